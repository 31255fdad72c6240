// The report as the Diagnostics node and the sidebar show it: the answer first.
import { actionButton } from "./actions.js";
import { machineDetails, runDetails } from "./details_view.js";
import { bar, button, chip, copyButton, element, folded, quiet, table } from "../core/elements.js";
import { searchButton } from "../search/dialog.js";
import { percent, seconds, t, words } from "../core/strings.js";
import { toast } from "./toasts.js";
import { showNode } from "../core/workflows.js";

const sentences = (list) => list.map(words).join(" ");
const buttons = (...each) => element("div", "ar-buttons", each);

// Where a button does the same as the command, the command goes under the fold.
function findingView(finding, label, controls) {
  const { id, severity, summary, fix, command, detail } = finding;
  const commandRow =
    command &&
    element("div", "ar-command", element("code", "", command), copyButton("copy", command));
  const hidden = [controls && commandRow, detail && element("pre", "", words(detail))].filter(
    Boolean,
  );
  return element(
    "div",
    `ar-finding ar-${severity}`,
    element("div", "", element("b", "", t("heading", { name: t(label) })), words(summary)),
    fix && quiet(words(fix)),
    controls || commandRow,
    hidden.length > 0 && folded(`details of ${id}`, t("details"), hidden),
  );
}

function findingsView(findings, actions) {
  const scripts = new Map([
    [findings.find((each) => each.offers_triton_script), "tritonScript"],
    [findings.find((each) => each.offers_script), "script"],
  ]);
  const download = (name) => actions && name && buttons(actionButton(actions, name));
  return findings.map((finding) =>
    findingView(finding, finding.severity, download(scripts.get(finding))),
  );
}

function gainsView({ gains, findings }, actions) {
  return gains.map(({ id, action }) => {
    const finding = findings.find((each) => each.id === id);
    const names = [action, "decline"].filter(Boolean);
    const row =
      actions &&
      buttons(
        searchButton(),
        names.map((name) => actionButton(actions, name, id)),
      );
    return findingView({ ...finding, severity: "ok" }, "faster", row);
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

const verdictView = ({ severity, summary }) =>
  element("div", `ar-verdict ar-${severity}`, words(summary));

export const originText = (name) => (name ? t("otherWorkflow", { name }) : t("unknownWorkflow"));

function answerView(page, findings, verdict, actions) {
  const { content } = page;
  const others = findings.filter(({ id }) => !content.gains.some((gain) => gain.id === id));
  const isUrgent = ({ id, severity }) => severity !== "info" || id === "nothing-ran";
  return [
    element("div", "ar-lead", sentences(content.lead)),
    quiet(sentences(content.small_print)),
    verdict && verdictView(verdict),
    gainsView(content, actions),
    findingsView(others.filter(isUrgent), actions),
    content.nodes.length > 0 && [
      element("h4", "", t("whatRan")),
      content.nodes.map((node) => nodeView(node, page)),
      namesView(page),
    ],
    Boolean(content.vram?.summary) && vramView(content.vram),
    findingsView(
      others.filter((finding) => !isUrgent(finding)),
      actions,
    ),
    runDetails(page),
  ];
}

const ending = (page) => [
  machineDetails(page),
  buttons(copyButton("copyBugReport", page.bug_report)),
];

// Without `actions`, it is only a record, and has no button that changes anything.
export function reportView(page, actions) {
  const { findings, verdict } = page.content;
  return [answerView(page, findings, verdict, actions), ending(page)];
}

// For a node in another workflow than the one that ran: the machine, and that run under a fold.
export function machineView(page, actions, origin) {
  const { findings, run } = page.content;
  const ofRun = findings.filter(({ id }) => run.findings.includes(id));
  const ofMachine = findings.filter((finding) => !ofRun.includes(finding));
  return [
    verdictView(page.machine_verdict),
    findingsView(ofMachine, actions),
    folded("other run", originText(origin), answerView(page, ofRun, null, actions)),
    ending(page),
  ];
}
