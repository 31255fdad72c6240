// The parts of the report that lie under folds.
import { chip, element, folded, quiet, table } from "./elements.js";
import { percent, t } from "./strings.js";

function shapeText(call) {
  const size = (name) => (call.ranges[name] ?? [call[name]]).join("-");
  const heads = call.heads === call.kv_heads ? call.heads : `${call.heads}/${call.kv_heads}`;
  const sizes = [size("q_len"), size("kv_len"), heads, call.head_dim, size("batch"), call.dtype];
  const text = t("{0} queries, {1} keys, {2} heads of width {3}, batch {4}, {5}", ...sizes);
  return call.mask ? t("{0}, with a {1} mask", text, call.mask) : text;
}

function callView(call, page) {
  const node = call.node_id ? `${call.title ?? call.node_type} #${call.node_id}` : "";
  return element(
    "div",
    "ar-call",
    element(
      "div",
      "ar-spread",
      element("b", "", node || t("Outside any node")),
      element("span", "", chip(call.backend, page), " ", t("Calls: {0}", call.count)),
    ),
    call.pack && quiet([call.pack, call.function].filter(Boolean).join(": ")),
    element("div", "", shapeText(call)),
    call.reasons.map((reason) => quiet(t(reason))),
  );
}

function sparseView(layers) {
  const header = ["Layer", "Work done", "Error", "Worst", "Sparse calls", "Dense calls"];
  const rows = layers.map((each) => [
    [each.node_id && `#${each.node_id}`, each.layer].filter(Boolean).join(" "),
    percent(each.share),
    each.error?.toFixed(3) ?? "-",
    each.worst_error?.toFixed(3) ?? "-",
    each.sparse_calls,
    each.dense_calls,
  ]);
  return table(header, rows);
}

function stateView({ name, about, state, detail }) {
  return element(
    "div",
    "ar-call",
    element("div", "ar-spread", element("b", "", t(name)), element("span", "", t(state))),
    about && element("div", "", t(about)),
    quiet(t(detail)),
  );
}

function flat(value) {
  if (Array.isArray(value)) return value.map(flat).join(", ") || "-";
  if (value && typeof value === "object")
    return Object.values(value).filter(Boolean).map(flat).join(" ");
  return t(String(value ?? "-"));
}

function environmentRows({ environment, cudnn, ptxas }) {
  const { passed, failed } = environment.triton_stages;
  const stages = t("passed: {0}; failed: {1}", flat(passed), flat(failed));
  return [
    ...Object.entries({ ...environment, triton_stages: stages }).map(([name, value]) => [
      name.replaceAll("_", " "),
      flat(value),
    ]),
    ["cuDNN", t("enabled: {0}; ComfyUI's list: {1}", cudnn.enabled, flat(cudnn.priority_list))],
    ...ptxas.flatMap((slot) => [
      [
        slot.program,
        slot.path ? `${slot.path} (CUDA ${slot.version}, ${t(slot.source)})` : t("none works"),
      ],
      ...slot.rejected.map(({ path, reason }) => [t("rejected"), `${path}: ${t(reason)}`]),
    ]),
  ];
}

export function detailsView(page) {
  const { calls, sparse_layers, backends, hooks } = page.content;
  const fold = (title, ...children) => folded(title, title, ...children);
  return [
    calls.length > 0 &&
      fold(
        "Shapes and reasons",
        calls.map((call) => callView(call, page)),
      ),
    sparse_layers.length > 0 && fold("Sparse layers", sparseView(sparse_layers)),
    fold("Backends", backends.map(stateView)),
    fold("Hooks", hooks.map(stateView)),
    fold("Environment", table(null, environmentRows(page.content))),
  ];
}
