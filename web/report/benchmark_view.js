// The Benchmark node's table and bar chart.
import { bar, chip, element, folded, quiet, table } from "../core/elements.js";
import { t, words } from "../core/strings.js";

const HEADER = ["backend", "time", "ms", "numericError", "memory"];

const digits = (value, most) => value.toLocaleString("en", { maximumSignificantDigits: most });

function answer(timed) {
  const quickest = timed.find(({ backend }) => backend !== "fastest");
  const native = timed.find(({ backend }) => backend === "sdpa");
  if (!native || timed.length < 2) return null;
  if (quickest === native) return t("sdpaQuickest");
  const times = (native.ms / quickest.ms).toFixed(1);
  return t("quickest", { backend: quickest.backend, times });
}

function shapeView({ heading, call, results }, place, page) {
  const timed = results.filter(({ ms }) => ms !== null).sort((a, b) => a.ms - b.ms);
  const rows = timed.map(({ backend, ms, error, scratch_mib, note }) => [
    [chip(backend, page), note && quiet(words(note))],
    bar(ms / timed.at(-1).ms),
    digits(ms, 3),
    `${digits(error * 100, 2)}%`,
    scratch_mib?.toFixed(0) ?? "-",
  ]);
  const refusals = results
    .filter(({ ms }) => ms === null)
    .map(({ backend, note }) => quiet(`${backend}: ${words(note)}`));
  return element(
    "div",
    "ar-call",
    element("div", "", element("b", "", t("heading", { name: words(heading) })), answer(timed)),
    table(HEADER, rows),
    folded(`shape ${place}`, t("details"), element("div", "", words(call)), refusals),
  );
}

export function benchmarkView({ content }, page) {
  const shapes = content.shapes.map((shape, place) => shapeView(shape, place, page));
  return [element("h4", "", words(content.device)), shapes];
}
