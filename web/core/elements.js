// Builds elements from text nodes alone, so that titles, paths and errors stay text.
import { choiceNamed } from "../nodes/choices.js";
import { t, words } from "./strings.js";

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return made;
}

export const quiet = (...children) => element("div", "ar-quiet", children);

export function button(label, action) {
  const made = element("button", "ar-button", t(label));
  made.type = "button";
  made.addEventListener("click", () => action(made));
  return made;
}

export function primary(label, action) {
  const made = button(label, action);
  made.classList.add("ar-primary");
  return made;
}

// `choices` are pairs of a value and its text.
export function picker(label, choices, value, action) {
  const options = choices.map(([each, text]) => new Option(text, each));
  const made = element("select", `ar-button ar-${label}`, options);
  made.addEventListener("change", () => action(made.value));
  return Object.assign(made, { value, ariaLabel: t(label) });
}

export function chip(backend, page) {
  const made = element("span", "ar-chip", backend);
  made.title = words(choiceNamed(backend, page)?.about);
  return made;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // The clipboard API is missing on plain HTTP, as when ComfyUI runs on another machine.
    const area = element("textarea", "", text);
    (document.querySelector("dialog:modal") ?? document.body).append(area); // the rest is inert
    area.select();
    const isCopied = document.execCommand("copy");
    area.remove();
    return isCopied;
  }
}

export function copyButton(label, text) {
  return button(label, async (made) => {
    made.textContent = t((await copy(text)) ? "copied" : "copyRefused");
    setTimeout(() => (made.textContent = t(label)), 1500);
  });
}

// By its name, it stays open when its panel is drawn again.
export function folded(name, title, ...children) {
  const made = element("details", "", element("summary", "", title), children);
  made.dataset.name = name;
  return made;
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
    header &&
      line(
        "th",
        header.map((title) => t(title)),
      ),
    rows.map((row) => line("td", row)),
  );
}

export function bar(share) {
  const fill = element("span", "ar-fill");
  fill.style.width = `${Math.max(1, share * 100)}%`;
  return element("span", "ar-bar", fill);
}
