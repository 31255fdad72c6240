// An element that keeps itself up to date for as long as it is on the page.
import { watch } from "./service.js";
import { language, t } from "./strings.js";

class Live extends HTMLElement {
  #drawnFrom = [];
  #unwatch;
  #isOpen = new Map(); // by name, also while a new run has nothing to put in a fold yet

  connectedCallback() {
    this.#unwatch = watch(() => this.redraw());
    this.redraw();
  }

  disconnectedCallback() {
    this.#unwatch();
  }

  // Drawing anew loses a selection or a click under way, so it is done only after a change.
  redraw() {
    const inputs = [language(), ...this.inputs()];
    if (inputs.every((input, place) => input === this.#drawnFrom[place])) return;
    this.#drawnFrom = inputs;
    for (const fold of this.querySelectorAll("details")) {
      this.#isOpen.set(fold.dataset.name, fold.open);
    }
    const { scrollTop } = this;
    let children;
    try {
      children = this.view(...inputs.slice(1));
    } catch (error) {
      console.error("Attention Router:", error);
      children = t("cannotShow"); // or what was true before would stay in view
    }
    this.replaceChildren(...[children].flat(Infinity).filter(Boolean));
    for (const fold of this.querySelectorAll("details")) {
      fold.open = this.#isOpen.get(fold.dataset.name) ?? false;
    }
    this.scrollTop = scrollTop;
  }
}
customElements.define("attention-router-live", Live);

// `view` is given what `inputs` returns, and must depend on nothing else.
export function live(className, inputs, view) {
  return Object.assign(new Live(), { className: `ar-panel ${className}`, inputs, view });
}
