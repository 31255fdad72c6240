// The page's language. Its own labels are in locales/<language>/main.json, under attentionRouter.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";

const locales = await (await api.fetchApi("/i18n")).json();

export const language = () => app.extensionManager?.setting.get("Comfy.Locale");

// The server sends each of its messages in every language, and names and paths as plain strings.
export const words = (text) => text?.words?.[language()] ?? text?.words?.en ?? text ?? "";

export const label = (key) =>
  locales[language()]?.attentionRouter?.[key] ?? locales.en.attentionRouter[key];

// A label, as in t("calls", { count: 3 }). A value may be one of the server's messages.
export const t = (key, values = {}) =>
  (label(key) ?? key).replace(/\{(\w+)\}/g, (_, name) => words(values[name]));

export function seconds(value) {
  const decimals = value >= 10 ? 0 : value >= 1 ? 1 : 2;
  const options = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  return Math.max(value, 0.01).toLocaleString("en", options);
}

export const percent = (share) => (share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);

export function duration(value) {
  if (value < 90) return t("someSeconds", { count: Math.max(1, Math.round(value)) });
  if (value < 5400) return t("someMinutes", { count: Math.round(value / 60) });
  return t("someHours", { count: (value / 3600).toFixed(1) });
}
