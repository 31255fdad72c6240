// The parts of the report that lie under folds.
import { chip, element, folded, quiet, table } from "../core/elements.js";
import { label, percent, t, words } from "../core/strings.js";

// The label for one of the report's fixed values, such as a state.
const named = (kind, value) => label(`${kind}_${value.replaceAll(" ", "_")}`) ?? value;
const fold = (key, ...children) => folded(key, t(key), ...children);

function shapeText(call) {
  const size = (name) => (call.ranges[name] ?? [call[name]]).join("-");
  const shape = t("shape", {
    queries: size("q_len"),
    keys: size("kv_len"),
    heads: call.heads === call.kv_heads ? call.heads : `${call.heads}/${call.kv_heads}`,
    width: call.head_dim,
    batch: size("batch"),
    dtype: call.dtype,
  });
  return call.mask ? t("shapeWithMask", { shape, mask: call.mask }) : shape;
}

function callView(call, page) {
  return element(
    "div",
    "ar-call",
    element(
      "div",
      "ar-spread",
      element("b", "", call.title ?? call.node_type ?? t("outsideNodes")),
      element("span", "", chip(call.backend, page), " ", t("calls", { count: call.count })),
    ),
    call.pack && quiet([call.pack, call.function].filter(Boolean).join(": ")),
    element("div", "", shapeText(call)),
    call.reasons.map((reason) => quiet(words(reason))),
  );
}

const protectedText = (counts) =>
  Object.entries(counts)
    .map(([kind, count]) => t(`tokens_${kind}`, { count }))
    .join(", ");

function sparseView({ sparse_layers, nodes }) {
  const header = ["layer", "workDone", "numericError", "worstError", "sparseCalls", "denseCalls"];
  const titleOf = (id) => nodes.find(({ node_id }) => node_id === id)?.title;
  const rows = sparse_layers.map((each) => [
    [titleOf(each.node_id), each.layer].filter(Boolean).join(" "),
    percent(each.share),
    each.error?.toFixed(3) ?? "-",
    each.worst_error?.toFixed(3) ?? "-",
    each.sparse_calls,
    each.dense_calls,
  ]);
  const notes = sparse_layers
    .filter((each) => Object.keys(each.protected).length)
    .map((each) =>
      t("protectedTokens", { node: titleOf(each.node_id), tokens: protectedText(each.protected) }),
    );
  return [[...new Set(notes)].map((note) => quiet(note)), table(header, rows)];
}

function stateView({ name, about, state, detail }) {
  const head = [element("b", "", words(name)), element("span", "", named("state", state))];
  return element(
    "div",
    "ar-call",
    element("div", "ar-spread", head),
    about && element("div", "", words(about)),
    quiet(words(detail)),
  );
}

function flat(value) {
  if (Array.isArray(value)) return value.map(flat).join(", ") || "-";
  if (typeof value === "boolean") return t(value ? "yes" : "no");
  if (!value || typeof value !== "object" || value.words) return String(words(value ?? "-"));
  return Object.values(value).filter(Boolean).map(flat).join(" ");
}

function environmentRows({ environment, cudnn, ptxas }) {
  const { passed, failed } = environment.triton_stages;
  const triton_stages = t("stages", { passed: flat(passed), failed: flat(failed) });
  const cudnn_attention = t("cudnnState", {
    enabled: flat(cudnn.enabled),
    list: flat(cudnn.priority_list),
  });
  const facts = Object.entries({ ...environment, triton_stages, cudnn_attention });
  return [
    ...facts.map(([key, value]) => [named("env", key), flat(value)]),
    ...ptxas.flatMap(({ program, path, version, source, rejected }) => [
      [program, path ? `${path} (CUDA ${version}, ${words(source)})` : t("noneWorks")],
      ...rejected.map((each) => [t("rejected"), `${each.path}: ${words(each.reason)}`]),
    ]),
  ];
}

export function runDetails(page) {
  const { calls, sparse_layers } = page.content;
  const shapes = calls.map((call) => callView(call, page));
  return [
    calls.length > 0 && fold("shapes", shapes),
    sparse_layers.length > 0 && fold("sparseLayers", sparseView(page.content)),
  ];
}

export function machineDetails({ content }) {
  return [
    fold("backends", content.backends.map(stateView)),
    fold("hooks", content.hooks.map(stateView)),
    fold("environment", table(null, environmentRows(content))),
  ];
}
