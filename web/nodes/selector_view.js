// Shows on a selector what its choice means, and what came of it in its workflow's last run.
import { choiceNamed } from "./choices.js";
import { element, quiet } from "../core/elements.js";
import { t, words } from "../core/strings.js";
import { nodeFor } from "../core/workflows.js";

const note = (severity, text) => element("div", `ar-finding ar-${severity}`, text);

function lastRun(node, backend, report) {
  if (!report) return quiet(t("notRun"));
  // A subgraph that is used twice runs its selector twice.
  const outcomes = report.selectors.filter(({ node_id }) => nodeFor(node_id) === node);
  if (!outcomes.length) return quiet(t("notInRun"));
  const requested = outcomes.flatMap((each) => each.requested);
  const hasStopped = outcomes.some(({ severity }) => severity === "error");
  if (requested.length && !requested.includes(backend) && !hasStopped) {
    return quiet(t("ranWithOther", { backend: requested[0] }));
  }
  const sentence = ({ summary, why }) => [summary, why].map(words).join(" ").trim();
  const distinct = new Map(outcomes.map((each) => [sentence(each), each.severity]));
  const ids = outcomes.flatMap((each) => each.findings);
  const findings = report.findings.filter(({ id }) => ids.includes(id));
  return [
    findings.map(({ severity, summary, fix }) => note(severity, [words(summary), " ", words(fix)])),
    [...distinct].map(([text, severity]) =>
      severity ? note(severity, text) : element("div", "", text),
    ),
  ];
}

// The panel is small, so what went wrong comes first.
export function selectorView(node, backend, report, page) {
  const { lacking, about } = choiceNamed(backend, page) ?? {};
  return [
    element("div", "ar-last-run", lastRun(node, backend, report?.content)),
    lacking
      ? note("warning", t("cannotRun", { backend, reason: lacking }))
      : about && quiet(words(about)),
  ];
}
