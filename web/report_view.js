// The report as the Diagnostics node and the sidebar show it.
import { bar, copyButton, element, folded, table } from "./elements.js";
import { t } from "./strings.js";

const LABELS = { error: "Problem", warning: "Warning", info: "Note" };

function findingView({ severity, summary, fix, command, detail }) {
  return element(
    "div",
    `ar-finding ar-${severity}`,
    element("div", "", element("b", "", `${t(LABELS[severity])}: `), summary),
    fix && element("div", "ar-quiet", fix),
    command &&
      element("div", "ar-command", element("code", "", command), copyButton("Copy", command)),
    detail && folded("Details", element("pre", "", detail)),
  );
}

function shapeText(call) {
  const size = (name) => (call.ranges[name] ?? [call[name]]).join("-");
  const heads = call.heads === call.kv_heads ? call.heads : `${call.heads}/${call.kv_heads}`;
  const mask = call.mask ? `, ${call.mask} mask` : "";
  const tokens = `${size("q_len")} x ${size("kv_len")} tokens`;
  return `${size("batch")} x ${heads} heads of ${call.head_dim}, ${tokens}, ${call.dtype}${mask}`;
}

function callView(call) {
  const node = call.node_id ? `${call.node_type} #${call.node_id}` : "outside any node";
  const lost = call.lost ? `; ${call.lost} lost` : "";
  const decider = `${call.requested}, by ${call.override ?? call.decided_by}${lost}`;
  return element(
    "div",
    "ar-call",
    element(
      "div",
      "ar-spread",
      element("b", "", node),
      element("span", "", element("span", "ar-chip", call.backend), ` ${call.count} ${t("calls")}`),
    ),
    call.pack && element("div", "ar-quiet", [call.pack, call.function].filter(Boolean).join(": ")),
    element("div", "", shapeText(call)),
    element("div", "ar-quiet", `${call.reasons.join("; ")} (${decider})`),
  );
}

function callsView({ calls, shares }) {
  if (!calls.length) return element("div", "ar-quiet", t("No attention has run yet."));
  const rows = shares.map(({ backend, share }) => [
    backend,
    bar(share),
    `${Math.round(share * 100)}%`,
  ]);
  return [table(null, rows), ...calls.map(callView)];
}

function sparseView({ sparse_layers: layers = [] }) {
  const header = ["Layer", "Share", "Error", "Worst", "Sparse calls", "Dense calls"];
  const rows = layers.map((each) => [
    [each.node_id && `#${each.node_id}`, each.layer].filter(Boolean).join(" "),
    `${Math.round(each.share * 100)}%`,
    each.error?.toFixed(3) ?? "-",
    each.worst_error?.toFixed(3) ?? "-",
    each.sparse_calls,
    each.dense_calls,
  ]);
  return rows.length ? [folded("Sparse layers", table(header, rows))] : [];
}

function stateView({ name, state, detail }) {
  const head = element("div", "ar-spread", element("b", "", name), element("span", "", state));
  return element("div", "ar-call", head, element("div", "ar-quiet", detail));
}

function flat(value) {
  if (Array.isArray(value)) return value.map(flat).join(", ") || "none";
  if (value && typeof value === "object")
    return Object.values(value).filter(Boolean).map(flat).join(" ");
  return String(value ?? "none");
}

function environmentRows({ environment, cudnn, ptxas }) {
  const { passed, failed } = environment.triton_stages;
  const facts = {
    ...environment,
    triton_stages: `passed: ${flat(passed)}; failed: ${flat(failed)}`,
  };
  return [
    ...Object.entries(facts).map(([name, value]) => [name.replaceAll("_", " "), flat(value)]),
    ["cuDNN attention", `enabled: ${cudnn.enabled}; ComfyUI's list: ${flat(cudnn.priority_list)}`],
    ...ptxas.flatMap((slot) => [
      [
        slot.program,
        slot.path ? `${slot.path} (CUDA ${slot.version}, ${slot.source})` : "none works",
      ],
      ...slot.rejected.map(({ path, reason }) => ["rejected", `${path}: ${reason}`]),
    ]),
  ];
}

export function reportView({ content, bug_report }, ...buttons) {
  return [
    element("div", `ar-verdict ar-${content.verdict.severity}`, t(content.verdict.summary)),
    element("div", "ar-buttons", copyButton("Copy for a bug report", bug_report), buttons),
    ...content.findings.map(findingView),
    element("h4", "", t("What ran")),
    element("div", "", callsView(content)),
    ...sparseView(content),
    folded("Backends", ...content.backends.map(stateView)),
    folded("Hooks", ...content.hooks.map(stateView)),
    folded("Environment", table(null, environmentRows(content))),
  ];
}
