// The Benchmark node's table and bar chart.
import { bar, chip, element, folded, quiet, table } from "./elements.js";
import { t } from "./strings.js";

const HEADER = ["Backend", "Time (shorter is better)", "ms", "Error", "Memory, MiB"];

const digits = (value, most) => value.toLocaleString("en", { maximumSignificantDigits: most });

function answer(timed) {
  const quickest = timed.find(({ backend }) => backend !== "fastest");
  const native = timed.find(({ backend }) => backend === "sdpa");
  if (!native || timed.length < 2) return null;
  if (quickest === native) return t("sdpa is the quickest.");
  const times = (native.ms / quickest.ms).toFixed(1);
  return t("{0} is the quickest, at {1} times the speed of sdpa.", quickest.backend, times);
}

function shapeView({ name, call, results }, place, page) {
  const timed = results.filter(({ ms }) => ms !== null).sort((a, b) => a.ms - b.ms);
  const rows = timed.map(({ backend, ms, error, scratch_mib, note }) => [
    [chip(backend, page), note && quiet(t(note))],
    bar(ms / timed.at(-1).ms),
    digits(ms, 3),
    `${digits(error * 100, 2)}%`,
    scratch_mib?.toFixed(0) ?? "-",
  ]);
  const refusals = results
    .filter(({ ms }) => ms === null)
    .map(({ backend, note }) => quiet(`${backend}: ${t(note)}`));
  return element(
    "div",
    "ar-call",
    element("div", "", element("b", "", t("{0}: ", name)), answer(timed)),
    table(HEADER, rows),
    folded(`shape ${place}`, "Details", element("div", "", t(call)), refusals),
  );
}

export function benchmarkView({ content }, page) {
  const shapes = content.shapes.map((shape, place) => shapeView(shape, place, page));
  return [element("h4", "", content.device), shapes];
}
