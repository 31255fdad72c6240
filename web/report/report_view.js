// The report as the Diagnostics node and the sidebar show it: the answer first.
import { actionButton } from "./actions.js";
import { machineDetails, runDetails } from "./details_view.js";
import { bar, button, chip, copyButton, element, folded, quiet, table } from "../core/elements.js";
import { percent, seconds, t, words } from "../core/strings.js";
import { toast } from "./toasts.js";
import { HERE, showNode } from "../core/workflows.js";

const sentences = (list) => list.map(words).join(" ");
const buttons = (...each) => element("div", "ar-buttons", each);

// A fix may speak of the detail, as in "delete the folders listed below", so that is not folded.
// A command is, where a button does the same.
function findingView({ id, severity, summary, fix, command, detail }, label, controls) {
  const block = detail && element("pre", "", words(detail));
  const line =
    command &&
    element("div", "ar-command", element("code", "", command), copyButton("copy", command));
  return element(
    "div",
    `ar-finding ar-${severity}`,
    element("div", "", element("b", "", t("heading", { name: t(label) })), words(summary)),
    fix && quiet(words(fix)),
    controls,
    line && (controls ? folded(`command of ${id}`, t("orCommand"), line) : line),
    block && (fix ? block : folded(`details of ${id}`, t("details"), block)),
  );
}

// As in the verdict's count, those that read the same are one.
function merged(findings) {
  const byText = new Map();
  for (const finding of findings) {
    const key = JSON.stringify([finding.kind, finding.summary]);
    const first = byText.get(key);
    const detail = first && [...new Set([first.detail, finding.detail].map(words))].join("\n");
    byText.set(key, first ? { ...first, detail } : finding);
  }
  return [...byText.values()];
}

function findingsView(all, actions) {
  const findings = merged(all);
  const buttonOf = new Map([
    [findings.find((each) => each.kind === "demoted"), "retry"],
    [findings.find((each) => each.offers_triton_script), "tritonScript"],
    [findings.find((each) => each.offers_script), "script"],
  ]);
  const controls = (name) => actions && name && buttons(actionButton(actions, name));
  return findings.map((each) => findingView(each, each.severity, controls(buttonOf.get(each))));
}

function gainsView({ gains, findings }, actions) {
  return gains.map(({ id, action }) => {
    const names = [action, "decline"].filter(Boolean);
    const row = actions && buttons(names.map((name) => actionButton(actions, name, id)));
    return findingView(
      findings.find((each) => each.id === id),
      "faster",
      row,
    );
  });
}

function nodeView({ node_id, title, asked, ran, cached, seconds: took }, page) {
  const show = async () => {
    if (await showNode(page.content.run.prompt_id, node_id)) return;
    toast("info", t("nodeNotOpen"));
  };
  const name = node_id
    ? Object.assign(button("showNode", show), { className: "ar-link", textContent: title })
    : element("b", "", t("outsideNodes"));
  if (node_id) name.title = t("showNode");
  const time =
    took && !cached && element("span", "", t("aboutSeconds", { seconds: seconds(took) }));
  const way = ({ backend, why, share }) =>
    element(
      "div",
      "ar-way",
      element("div", "", chip(backend, page), ran.length > 1 && quiet(percent(share))),
      element("div", "", words(why)),
    );
  return element(
    "div",
    "ar-node",
    element("div", "ar-spread", name, time),
    cached && element("div", "ar-cached", t("cached")),
    quiet(sentences(asked)),
    ran.map(way),
  );
}

function vramView({ summary, total, nodes }) {
  const whole = Math.max(total, nodes[0]?.peak ?? 0);
  const rows = nodes.map(({ node, peak, size }) => [words(node), bar(peak / whole), words(size)]);
  return folded("vram", words(summary), table(null, rows), quiet(t("vramCounts")));
}

function namesView(page) {
  const ran = new Set(page.content.nodes.flatMap((node) => node.ran.map((way) => way.backend)));
  const explained = page.choices.filter(({ name }) => ran.has(name));
  return element(
    "div",
    "ar-names",
    explained.map(({ name, about }) => quiet(element("b", "", name), ": ", words(about))),
  );
}

const originText = (name) => (name ? t("otherWorkflow", { name }) : t("unknownWorkflow"));
const isUrgent = ({ kind, severity }) => severity !== "info" || kind === "node-failed";

// ComfyUI may have died in this run, so its own verdict no longer holds.
function openingView({ lead, small_print, verdict, run }, trouble) {
  const { severity, summary } = trouble
    ? { severity: "warning", summary: t("stale", { trouble }) }
    : verdict;
  return [
    !(trouble && run.status === "running") && element("div", "ar-lead", sentences(lead)),
    quiet(sentences(small_print)),
    element("div", `ar-verdict ar-${severity}`, words(summary)),
  ];
}

// Without `actions`, it is only a record, and has no button that changes anything.
export function reportView(page, actions, origin, trouble) {
  const { content } = page;
  const { findings, gains, nodes } = content;
  const others = findings.filter(({ id }) => !gains.some((gain) => gain.id === id));
  const notes = others.filter((finding) => !isUrgent(finding));
  return [
    origin !== HERE && element("div", "ar-origin", originText(origin)),
    openingView(content, trouble),
    findingsView(others.filter(isUrgent), actions),
    gainsView(content, actions),
    nodes.length > 0 && [
      element("h4", "", t("whatRan")),
      nodes.map((node) => nodeView(node, page)),
      namesView(page),
    ],
    Boolean(content.vram.summary) && vramView(content.vram),
    findingsView(notes, actions),
    runDetails(page),
    machineDetails(page),
    buttons(copyButton("copyBugReport", page.bug_report)),
  ];
}
