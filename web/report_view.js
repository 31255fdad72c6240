// The report as the Diagnostics node and the sidebar show it: the answer first.
import { actionButton, actionStatus } from "./actions.js";
import { detailsView } from "./details_view.js";
import { button, chip, copyButton, element, folded, quiet } from "./elements.js";
import { percent, seconds, t } from "./strings.js";
import { toast } from "./toasts.js";
import { showNode } from "./workflows.js";

const LABELS = { error: "Problem", warning: "Warning", info: "Note" };

const buttons = (...each) => element("div", "ar-buttons", each);

// Where a button does the same as the command, the command goes under the fold.
function findingView(finding, label, controls) {
  const { id, severity, summary, fix, command, detail } = finding;
  const commandRow =
    command &&
    element("div", "ar-command", element("code", "", command), copyButton("Copy", command));
  const hidden = [controls && commandRow, detail && element("pre", "", t(detail))].filter(Boolean);
  return element(
    "div",
    `ar-finding ar-${severity}`,
    element("div", "", element("b", "", t("{0}: ", t(label))), t(summary)),
    fix && quiet(t(fix)),
    controls || commandRow,
    hidden.length > 0 && folded(`details of ${id}`, "Details", hidden),
  );
}

function findingsView(findings, actions) {
  const scripted = actions && findings.find(({ offers_script }) => offers_script);
  const download = () => [
    buttons(actionButton(actions, "script")),
    actionStatus(actions, "script"),
  ];
  return findings.map((finding) =>
    findingView(finding, LABELS[finding.severity], finding === scripted && download()),
  );
}

function gainsView({ gains, findings }, actions) {
  return gains.map(({ id, action }) => {
    const finding = findings.find((each) => each.id === id);
    const names = [action, "decline"].filter(Boolean);
    const row = actions && buttons(names.map((name) => actionButton(actions, name, id)));
    return findingView({ ...finding, severity: "ok" }, "Faster", row);
  });
}

function nodeView({ node_id, title, asked, ran, seconds: took }, page) {
  const show = async () => {
    if (await showNode(page.content.run.prompt_id, node_id)) return;
    toast("info", t("That node is not in a workflow that is open here."));
  };
  const name = node_id
    ? Object.assign(button("", show), { className: "ar-link", textContent: title })
    : element("b", "", t("Outside any node"));
  if (node_id) name.title = t("Show node #{0}", node_id);
  const way = ({ backend, why, share }) =>
    element(
      "div",
      "ar-way",
      element("div", "", chip(backend, page), ran.length > 1 && quiet(percent(share))),
      element("div", "", t(why)),
    );
  return element(
    "div",
    "ar-node",
    element("div", "ar-spread", name, took && element("span", "", t("about {0} s", seconds(took)))),
    quiet(asked.map((sentence) => t(sentence)).join(" ")),
    ran.map(way),
  );
}

function namesView(page) {
  const ran = new Set(page.content.nodes.flatMap((node) => node.ran.map((way) => way.backend)));
  const explained = page.choices.filter(({ name }) => ran.has(name));
  return element(
    "div",
    "ar-names",
    explained.map(({ name, about }) => quiet(element("b", "", name), ": ", t(about))),
  );
}

// Without `actions`, it is a record of an earlier run, and has no button that changes anything.
export function reportView(page, actions) {
  const { content } = page;
  const sentences = (list) => list.map((sentence) => t(sentence)).join(" ");
  const others = content.findings.filter(({ id }) => !content.gains.some((gain) => gain.id === id));
  const isUrgent = ({ id, severity }) => severity !== "info" || id === "nothing-ran";
  return [
    element("div", "ar-lead", sentences(content.lead)),
    quiet(sentences(content.small_print)),
    element("div", `ar-verdict ar-${content.verdict.severity}`, t(content.verdict.summary)),
    gainsView(content, actions),
    actions && actionStatus(actions, "gain"),
    findingsView(others.filter(isUrgent), actions),
    content.nodes.length > 0 && [
      element("h4", "", t("What ran")),
      content.nodes.map((node) => nodeView(node, page)),
      namesView(page),
    ],
    findingsView(
      others.filter((finding) => !isUrgent(finding)),
      actions,
    ),
    detailsView(page),
    buttons(copyButton("Copy for a bug report", page.bug_report)),
  ];
}
