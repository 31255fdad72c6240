// Shows on a selector what its choice means, and what really ran under it.
import { choiceNamed } from "./choices.js";
import { element, quiet } from "./elements.js";
import { t } from "./strings.js";
import { nodeFor } from "./workflows.js";

const note = (severity, text) => element("div", `ar-finding ar-${severity}`, text);

function lastRun(node, backend, report) {
  const ids = report?.run.selectors.filter((runId) => nodeFor(runId) === node) ?? [];
  if (!ids.length) return quiet(t("Not run yet."));
  const names = ids.map((runId) => `selector ${runId}`);
  const calls = report.calls.filter(({ decided_by }) => names.includes(decided_by));
  const about = ({ id }) => id.replace(/^selector-\w+:/, "");
  const notes = report.findings
    .filter((finding) => names.some((name) => about(finding).startsWith(`${name}:`)))
    .map(({ severity, summary }) => note(severity, t(summary)));
  if (!calls.length) return notes.length ? notes : t("No attention ran under it last time.");
  if (calls.every(({ requested }) => requested !== backend)) {
    return quiet(t("It last ran with {0} chosen.", calls[0].requested));
  }
  const ran = [...new Set(calls.map((call) => call.backend))].join(", ");
  return [element("div", "", t("In the last run, {0} did the work.", ran)), notes];
}

export function selectorView(node, backend, report, page) {
  const { lacking, about } = choiceNamed(backend, page) ?? {};
  return [
    lacking
      ? note("warning", t("This machine cannot run {0}: {1}.", backend, t(lacking)))
      : about && quiet(t(about)),
    element("div", "ar-last-run", lastRun(node, backend, report)),
  ];
}
