// The entries in ComfyUI's settings dialog. The pack's settings.json holds the real values.
import { app } from "../../scripts/app.js";
import { LIST_KERNELS, choiceLabel, listedBackends } from "./nodes/choices.js";
import { button, element } from "./core/elements.js";
import { live } from "./core/live.js";
import { lookSoon, refresh, request, state, watch } from "./core/service.js";
import { t, words } from "./core/strings.js";
import { toast } from "./report/toasts.js";

let stored = null; // in the file
let shown = null; // in the dialog
let saving = Promise.resolve();
let unsaved = 0;

function show(values) {
  stored = values;
  if (unsaved) return;
  shown = { ...values };
  const { setting } = app.extensionManager;
  for (const { id, key } of SETTINGS) {
    // ComfyUI also sends its own copy to the server, which may be away.
    if (key && setting.get(id) !== values[key]) setting.set(id, values[key])?.catch(() => {});
  }
}

async function save(key, value) {
  try {
    stored = await request("settings", { [key]: value });
  } catch (error) {
    toast("error", t("settingNotChanged", { reason: error.message }));
  }
  unsaved -= 1;
  show(stored);
  refresh();
}

function setting(group, key, entry) {
  // ComfyUI also calls this at start with its own remembered value, which must not be saved.
  const onChange = (given) => {
    const value = given ?? entry.defaultValue; // which is what an emptied field shows
    if (!shown || value === shown[key]) return;
    shown[key] = value;
    unsaved += 1;
    saving = saving.then(() => save(key, value));
  };
  const category = ["Attention Router", group, key];
  const sortOrder = group === "Main" ? 1 : 0;
  return { id: `AttentionRouter.${key}`, key, category, sortOrder, onChange, ...entry };
}

function backendOptions() {
  const chosen = app.extensionManager.setting.get("AttentionRouter.backend");
  return listedBackends(chosen).map((value) => ({
    value,
    text: choiceLabel(value, value === chosen),
  }));
}

const precisionOptions = () =>
  ["balanced", "exact"].map((value) => ({ value, text: t(`precision_${value}`) }));

// An open dialog asks for the options again only if they are another function.
function relabelBackends() {
  const entry = app.extensionManager.setting.settings?.["AttentionRouter.backend"];
  if (entry) entry.options = () => backendOptions();
}

async function repair() {
  try {
    const { settings, backup } = await request("repair_settings", {});
    show(settings);
    if (backup) toast("ok", t("settingsRepaired", { backup }));
    else toast("info", t("settingsSound"));
  } catch (error) {
    toast("error", error.message);
  }
  refresh();
}

const warning = (text) => element("div", "ar-finding ar-warning", words(text));

function inForceView(page, trouble) {
  if (trouble) return warning(trouble);
  if (!page) return t("checking");
  const mistakes = page.content.findings.filter(({ id }) => id.startsWith("settings:"));
  if (!page.outranking.length && !mistakes.length) return t("nothingOutranks");
  return [
    [...page.outranking, ...mistakes.map(({ summary }) => summary)].map(warning),
    mistakes.length > 0 && element("div", "ar-buttons", button("repairSettings", repair)),
  ];
}

// The dialog lists each group from its last entry to its first.
export const SETTINGS = [
  setting("Advanced", "provide_flash_attn", {
    name: "Stand in for flash-attn (provide_flash_attn)",
    tooltip: "Node packs that demand flash-attn run on the router. Restart ComfyUI afterwards.",
    type: "boolean",
    defaultValue: false,
  }),
  setting("Advanced", "allow_cudnn", {
    name: "Allow cuDNN as a last resort (allow_cudnn)",
    tooltip: "One guarded call at a time, where nothing else keeps up with stock ComfyUI.",
    type: "boolean",
    defaultValue: true,
  }),
  setting("Advanced", "never_slower", {
    name: "Never slower than stock ComfyUI (never_slower)",
    tooltip: "Time each large kind of call once, and take an exact kernel where that is quicker.",
    type: "boolean",
    defaultValue: true,
  }),
  setting("Advanced", "guards", {
    name: "Guards",
    tooltip: "Check lossy kernels on real data, and repair NaN and infinity.",
    type: "boolean",
    defaultValue: true,
  }),
  setting("Advanced", "sparse_min_tokens", {
    name: "Shortest sequence for sparse (sparse_min_tokens)",
    tooltip: "Under sparse, calls with fewer queries or keys run as under auto.",
    type: "number",
    attrs: { min: 0, max: 10000000, step: 1024 },
    defaultValue: 12288,
  }),
  setting("Advanced", "sage_min_tokens", {
    name: "Shortest sequence for Sage (sage_min_tokens)",
    tooltip: "Under auto, calls with fewer queries or keys stay on PyTorch's attention.",
    type: "number",
    attrs: { min: 0, max: 10000000, step: 64 },
    defaultValue: 1024,
  }),
  {
    id: LIST_KERNELS,
    name: "List every kernel",
    tooltip: "The lists of backends, here and on selectors, also offer single kernels by name.",
    category: ["Attention Router", "Advanced", "listKernels"],
    onChange: lookSoon,
    type: "boolean",
    defaultValue: false,
  },
  {
    id: "AttentionRouter.outranking",
    name: "What outranks these settings",
    category: ["Attention Router", "Main", "outranking"],
    sortOrder: 1,
    type: () => live("ar-in-force", () => [state.page, state.trouble], inForceView),
    defaultValue: null,
  },
  setting("Main", "precision", {
    name: "Precision",
    tooltip: "For auto and fastest. Balanced is quicker, and may change fine detail a little.",
    type: "combo",
    options: precisionOptions,
    defaultValue: "balanced",
  }),
  setting("Main", "backend", {
    name: "Default backend",
    tooltip:
      "For nodes with no selector before them. ComfyUI does not rerun cached nodes for this.",
    type: "combo",
    options: backendOptions,
    defaultValue: "auto",
  }),
];

export function followSettings() {
  let seen = null;
  watch(() => {
    if (state.page === seen) return;
    seen = state.page;
    show(seen.content.settings);
    relabelBackends();
  });
  // The first report takes some seconds. If this fails, that brings the settings.
  request("settings").then(show, () => {});
}
