// The Benchmark node's table and bar chart.
import { bar, element, table } from "./elements.js";

function shapeView({ name, call, results }) {
  const timed = results.filter(({ ms }) => ms !== null).sort((a, b) => a.ms - b.ms);
  const rows = timed.map(({ backend, ms, error, scratch_mib, note }) => [
    note ? `${backend} (${note})` : backend,
    bar(ms / timed.at(-1).ms),
    ms.toPrecision(3),
    error.toExponential(1),
    scratch_mib?.toFixed(0) ?? "-",
  ]);
  const refusals = results.filter(({ ms }) => ms === null);
  return element(
    "div",
    "ar-call",
    element("b", "", name),
    element("div", "", call),
    table(["Backend", "Time", "ms", "Error", "MiB"], rows),
    refusals.map(({ backend, note }) => element("div", "ar-quiet", `${backend}: ${note}`)),
  );
}

export function benchmarkView({ content }) {
  return [element("h4", "", content.device), ...content.shapes.map(shapeView)];
}
