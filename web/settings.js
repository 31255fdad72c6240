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
    tooltip: "Lets node packs that demand flash-attn run without it. Restart ComfyUI afterwards.",
    type: "boolean",
    defaultValue: false,
  }),
  setting("Advanced", "allow_cudnn", {
    name: "Allow cuDNN as a last resort (allow_cudnn)",
    tooltip: "It is used only where all else is slower. Turn it off if cuDNN crashes on your card.",
    type: "boolean",
    defaultValue: true,
  }),
  setting("Advanced", "never_slower", {
    name: "Never slower than stock ComfyUI (never_slower)",
    tooltip: "Times each new size of picture or video once, and avoids a backend that is slower.",
    type: "boolean",
    defaultValue: true,
  }),
  setting("Advanced", "guards", {
    name: "Guards",
    tooltip: "Checks quick attention as it runs, and redoes what would come out black or wrong.",
    type: "boolean",
    defaultValue: true,
  }),
  setting("Advanced", "sparse_min_tokens", {
    name: "Shortest sequence for sparse (sparse_min_tokens)",
    tooltip: "sparse skips nothing in smaller videos. 81 frames of Wan at 480p are 32,760 tokens.",
    type: "number",
    attrs: { min: 0, max: 10000000, step: 1024 },
    defaultValue: 12288,
  }),
  setting("Advanced", "sage_min_tokens", {
    name: "Shortest sequence for Sage (sage_min_tokens)",
    tooltip: "Under auto, smaller pictures stay exact. Flux at 512x512 is just over 1,024 tokens.",
    type: "number",
    attrs: { min: 0, max: 10000000, step: 64 },
    defaultValue: 1024,
  }),
  {
    id: LIST_KERNELS,
    name: "List every backend",
    tooltip: "The lists here and in Attention Backend Select also offer the specialist ones.",
    category: ["Attention Router", "Advanced", "listKernels"],
    onChange: lookSoon,
    type: "boolean",
    defaultValue: false,
  },
  {
    id: "AttentionRouter.outranking",
    name: "What wins over these settings",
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
      "Used unless an Attention Backend Select says otherwise. Change the seed to see its effect.",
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
