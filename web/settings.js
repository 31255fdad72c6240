// The entries in ComfyUI's settings dialog. The pack's settings.json holds the real values.
import { app } from "../../scripts/app.js";
import { request, toast } from "./service.js";

let stored = null;
let saving = Promise.resolve();

async function show(values) {
  stored = values;
  for (const { id, key } of SETTINGS) {
    if (app.extensionManager.setting.get(id) !== values[key]) {
      await app.extensionManager.setting.set(id, values[key]);
    }
  }
}

async function save(key, value) {
  if (value === stored[key]) return;
  try {
    stored = await request("settings", { [key]: value });
    if (stored[key] !== value)
      throw new Error("ATTENTION_ROUTER_BACKEND is set, and overrides this.");
  } catch (error) {
    toast("error", error.message);
    await show(stored);
  }
}

function setting(key, entry) {
  // ComfyUI also calls this at start with its own remembered value, which must not be saved.
  const onChange = (value) => {
    if (stored && value !== null) saving = saving.then(() => save(key, value));
  };
  return {
    id: `AttentionRouter.${key}`,
    key,
    category: ["Attention Router", "Routing", key],
    onChange,
    ...entry,
  };
}

export const SETTINGS = [
  setting("provide_flash_attn", {
    name: "Stand in for flash-attn (provide_flash_attn)",
    tooltip: "Node packs that demand flash-attn run on the router. Restart ComfyUI afterwards.",
    type: "boolean",
    defaultValue: false,
  }),
  setting("allow_cudnn", {
    name: "Allow cuDNN as a last resort (allow_cudnn)",
    tooltip: "One guarded call at a time, where nothing else keeps up with stock ComfyUI.",
    type: "boolean",
    defaultValue: true,
  }),
  setting("never_slower", {
    name: "Never slower than stock ComfyUI (never_slower)",
    tooltip: "Time each large kind of call once, and take an exact kernel where that is quicker.",
    type: "boolean",
    defaultValue: true,
  }),
  setting("guards", {
    name: "Guards",
    tooltip: "Check lossy kernels on real data, and repair NaN and infinity.",
    type: "boolean",
    defaultValue: true,
  }),
  setting("sparse_min_tokens", {
    name: "Shortest sequence for sparse (sparse_min_tokens)",
    tooltip: "Under sparse, calls with fewer queries or keys run as under auto.",
    type: "number",
    attrs: { min: 0, max: 10000000, step: 1024 },
    defaultValue: 12288,
  }),
  setting("sage_min_tokens", {
    name: "Shortest sequence for Sage (sage_min_tokens)",
    tooltip: "Under auto, calls with fewer queries or keys stay on PyTorch's attention.",
    type: "number",
    attrs: { min: 0, max: 10000000, step: 64 },
    defaultValue: 1024,
  }),
  setting("precision", {
    name: "Precision",
    tooltip: "For auto and fastest: balanced allows 8-bit kernels on long calls; exact does not.",
    type: "combo",
    options: ["balanced", "exact"],
    defaultValue: "balanced",
  }),
  setting("backend", {
    name: "Default backend",
    tooltip:
      "For nodes with no selector before them. ComfyUI does not rerun cached nodes for this.",
    type: "combo",
    options: ["auto"],
    defaultValue: "auto",
  }),
];

export function offerBackends(names) {
  SETTINGS.at(-1).options.splice(0, Infinity, ...names);
}

export async function loadSettings() {
  await show(await request("settings"));
}
