// The page's language. The server sends the Chinese for its own sentences along with them.
import { app } from "../../scripts/app.js";
import { LABELS } from "./labels_zh.js";

const chinese = new Map(Object.entries(LABELS));

export const language = () => app.extensionManager?.setting.get("Comfy.Locale");

export function learn(phrasebook = {}) {
  for (const [english, translated] of Object.entries(phrasebook)) chinese.set(english, translated);
}

// The values take the places of {0}, {1} and so on.
export function t(text, ...values) {
  const said = (language() === "zh" && chinese.get(text)) || text;
  return values.length ? said.replace(/\{(\d)\}/g, (_, place) => values[place]) : said;
}

export function seconds(value) {
  const decimals = value >= 10 ? 0 : value >= 1 ? 1 : 2;
  const options = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  return Math.max(value, 0.01).toLocaleString("en", options);
}

export const percent = (share) => (share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);
