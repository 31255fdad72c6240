// Builds elements from text nodes alone, so that titles, paths and errors stay text.
import { t } from "./strings.js";

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

export function button(label, action) {
  const made = element("button", "ar-button", t(label));
  made.type = "button";
  made.addEventListener("click", async () => {
    made.disabled = true;
    try {
      await action(made);
    } finally {
      made.disabled = false;
    }
  });
  return made;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // The clipboard API is missing on plain HTTP, as when ComfyUI runs on another machine.
    const area = element("textarea", "", text);
    document.body.append(area);
    area.select();
    document.execCommand("copy");
    area.remove();
  }
}

export function copyButton(label, text) {
  return button(label, async (made) => {
    await copy(text);
    made.textContent = t("Copied");
    setTimeout(() => (made.textContent = t(label)), 1500);
  });
}

export function folded(title, ...children) {
  return element("details", "", element("summary", "", t(title)), ...children);
}

export function table(header, rows) {
  const line = (tag, cells) =>
    element(
      "tr",
      "",
      cells.map((cell) => element(tag, "", cell)),
    );
  return element(
    "table",
    "",
    header && line("th", header.map(t)),
    rows.map((row) => line("td", row)),
  );
}

export function bar(share) {
  const fill = element("span", "ar-fill");
  fill.style.width = `${Math.max(1, share * 100)}%`;
  return element("span", "ar-bar", fill);
}
