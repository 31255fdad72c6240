// Registers the node panels, the sidebar tab and the settings with ComfyUI.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { benchmarkView } from "./benchmark_view.js";
import { button, element } from "./elements.js";
import { reportView } from "./report_view.js";
import { decorateSelector, redrawSelectors } from "./selector.js";
import { refresh, watch } from "./service.js";
import { SETTINGS, loadSettings, offerBackends } from "./settings.js";
import { t } from "./strings.js";

const SELECTOR = "AttentionBackendSelect";
const VIEWS = { AttentionDiagnostics: reportView, AttentionBenchmark: benchmarkView };

function addPanel(node, className, leastHeight) {
  const panel = element("div", `ar-panel ${className}`);
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => leastHeight };
  node.addDOMWidget(
    "attention_router",
    "div",
    element("div", "ar-frame", panel),
    options,
  ).serialize = false;
  panel.parentElement.style.minHeight = `${leastHeight - 20}px`;
  return panel;
}

function decorateReporter(node, view) {
  const panel = addPanel(node, "ar-result", 260);
  panel.append(element("div", "ar-quiet", t("Run the workflow to see the result here.")));
  node.showAttentionResult = (output) => {
    if (output?.attention_router) panel.replaceChildren(...view(output.attention_router.at(-1)));
  };
  const { onExecuted } = node;
  node.onExecuted = function (output) {
    onExecuted?.call(this, output);
    node.showAttentionResult(output);
  };
  node.setSize([480, 460]);
}

function restoreResults(outputs) {
  for (const node of app.graph?.nodes ?? []) node.showAttentionResult?.(outputs?.[node.id]);
}

function addSidebarTab() {
  const panel = element("div", "ar-panel ar-sidebar", t("Checking this install..."));
  watch((page) => {
    const selfTest = button("Run the self-test again", () => refresh("self_test"));
    const clear = button("Clear demotions", () => refresh("clear_demotions"));
    panel.replaceChildren(
      element("h3", "", "Attention Router"),
      ...reportView(page, selfTest, clear),
    );
  });
  app.extensionManager.registerSidebarTab({
    id: "attention-router",
    icon: "pi pi-bolt",
    title: "Attention",
    tooltip: "Attention Router",
    type: "custom",
    render(container) {
      container.replaceChildren(panel);
      refresh();
    },
  });
}

app.registerExtension({
  name: "AttentionRouter",
  settings: SETTINGS,
  beforeRegisterNodeDef(_type, { name, input }) {
    if (name === SELECTOR) offerBackends(input.required.backend[1].options);
  },
  nodeCreated(node) {
    if (node.comfyClass === SELECTOR) decorateSelector(node, addPanel(node, "ar-status", 76));
    else if (Object.hasOwn(VIEWS, node.comfyClass)) decorateReporter(node, VIEWS[node.comfyClass]);
  },
  onNodeOutputsUpdated: restoreResults,
  afterConfigureGraph() {
    restoreResults(app.nodeOutputs);
    redrawSelectors();
  },
  async setup() {
    const styles = Object.assign(element("link"), {
      rel: "stylesheet",
      href: new URL("style.css", import.meta.url),
    });
    document.head.append(styles);
    addSidebarTab();
    // No node is executing once a prompt has ended, well or not, and its history is written.
    api.addEventListener("executing", ({ detail }) => detail === null && refresh());
    refresh();
    await loadSettings();
  },
});
