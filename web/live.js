// An element that keeps itself up to date for as long as it is on the page.
import { watch } from "./service.js";
import { language } from "./strings.js";

class Live extends HTMLElement {
  #drawnFrom = [];
  #unwatch;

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
    const open = [...this.querySelectorAll("details[open]")].map(({ dataset }) => dataset.name);
    const { scrollTop } = this;
    this.replaceChildren(...[this.view(...inputs.slice(1))].flat(Infinity).filter(Boolean));
    for (const fold of this.querySelectorAll("details")) {
      fold.open = open.includes(fold.dataset.name);
    }
    this.scrollTop = scrollTop;
  }
}
customElements.define("attention-router-live", Live);

// `view` is given what `inputs` returns, and must depend on nothing else.
export function live(className, inputs, view) {
  return Object.assign(new Live(), { className: `ar-panel ${className}`, inputs, view });
}
