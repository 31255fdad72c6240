// Wipes between any two trials. Both sides always show the same frame.
import { api } from "../../../scripts/api.js";
import { button, element, picker, quiet } from "../core/elements.js";
import { language, t, words } from "../core/strings.js";

const AHEAD = 6; // frames that are fetched before their turn

function slider(className, label, max, value, onInput) {
  const made = Object.assign(element("input", className), { type: "range", max, value });
  made.ariaLabel = t(label);
  made.addEventListener("input", () => onInput(made.valueAsNumber));
  return made;
}

// One output of one trial.
class Side {
  canvas = element("canvas");
  #images = new Map();

  constructor(search, { name, title, footage }, output) {
    Object.assign(this, { name, title, footage: footage[output] });
    this.folder = `/attention_router/searches/${search.id}/frames/${name}/${output}`;
    this.audio = this.footage.sample_rate && new Audio(this.#address("sound.wav"));
  }

  // A trial that is rendered again keeps its files' names.
  #address(file) {
    return api.apiURL(`${this.folder}/${file}?${this.footage.values}`);
  }

  // A long clip has a file only for every few frames.
  #image(frame) {
    const { frames, step, extension } = this.footage;
    const place = Math.floor(Math.min(frame, frames - 1) / step) * step;
    if (!this.#images.has(place)) {
      const image = new Image();
      image.src = this.#address(`${place}.${extension}`);
      const done = image.decode().then(
        () => image,
        () => null,
      );
      this.#images.set(place, done);
      if (this.#images.size > 2 * AHEAD) this.#images.delete(this.#images.keys().next().value);
    }
    return this.#images.get(place);
  }

  load(frame, isPlaying) {
    const image = this.#image(frame);
    for (let ahead = 1; isPlaying && ahead < AHEAD; ahead++) {
      this.#image((frame + ahead) % this.footage.frames);
    }
    return image;
  }

  draw(image, frame) {
    Object.assign(this.canvas, { width: image.naturalWidth, height: image.naturalHeight });
    this.canvas.getContext("2d").drawImage(image, 0, 0);
    this.canvas.dataset.frame = frame;
  }
}

export class WipeViewer extends HTMLElement {
  #key = "";
  #sides = [];
  #parts = {};
  #output = 0;
  #frame = 0;
  #wipe = 50;
  #turn = 0; // of the latest frame asked for
  #playing = null;
  #hearsLeft = false;
  #isZoomed = false;
  #left = ""; // the trial that the user put there
  #view;

  // `view` is given the name of a trial that is wanted on the right.
  constructor(view) {
    super();
    this.#view = view;
  }

  disconnectedCallback() {
    this.#pause();
  }

  show(search, row) {
    const output = row?.footage[this.#output] ? this.#output : Object.keys(row?.footage ?? {})[0];
    const rows = search?.rows.filter(({ footage }) => footage[output]) ?? [];
    const others = rows.filter((each) => each !== row);
    // Their present look, unless they chose another.
    const left = others.find(({ name }) => name === this.#left) ?? others[0] ?? row;
    const worst = (row?.is_reference ? left : row)?.worst_frames[output];
    const parts = [search?.id, left?.name, row?.name, output, rows.length, worst, language()];
    const key = row ? parts.join() : "";
    if (key === this.#key) return;
    const wasPlaying = this.#playing;
    const { scrollLeft = 0, scrollTop = 0 } = this.querySelector(".ar-window") ?? {};
    this.#pause();
    this.#key = key;
    this.className = key && "ar-panel ar-viewer";
    this.replaceChildren();
    if (!key) return;
    this.#sides = [left, row].map((each) => new Side(search, each, output));
    const outputs = Object.keys(row.footage).map((x) => [
      x,
      `${+x + 1}. ${words(search.outputs[x])}`,
    ]);
    const choices = (among) => among.map(({ name, title }) => [name, words(title)]);
    const pickOutput = (picked) => {
      this.#output = picked;
      this.show(search, row);
    };
    const pickLeft = (picked) => {
      this.#left = picked;
      this.show(search, row);
    };
    const sides = [
      picker("leftSide", choices(others), left.name, pickLeft),
      picker("rightSide", choices(rows), row.name, this.#view),
    ];
    const { frames } = row.footage[output];
    const content = [
      outputs.length > 1 && picker("output", outputs, output, pickOutput),
      left === row ? quiet(t("nothingBeside")) : element("div", "ar-spread", sides),
      ...(frames ? this.#pictures(frames, worst, left === row) : this.#sounds()),
    ];
    this.append(...content.filter(Boolean));
    if (!frames) return;
    const shown = this.#goTo(Math.min(this.#frame, frames - 1));
    shown.then(() => this.querySelector(".ar-window")?.scrollTo(scrollLeft, scrollTop));
    if (frames > 1 && wasPlaying) this.#play();
  }

  #sounds() {
    return this.#sides.map(({ title, audio }) =>
      element("div", "", quiet(words(title)), Object.assign(audio, { controls: true })),
    );
  }

  #pictures(frames, worst, isAlone) {
    const [left, trial] = this.#sides;
    const stage = element("div", "ar-stage", left.canvas, trial.canvas);
    if (!isAlone) stage.append(element("div", "ar-edge"));
    const wipeTo = (percent) => {
      wipe.value = this.#wipe = Math.max(0, Math.min(100, percent));
      stage.style.setProperty("--ar-wipe", `${this.#wipe}%`);
    };
    const wipe = slider("ar-wipe", "wipe", 100, this.#wipe, wipeTo);
    wipeTo(this.#wipe);
    const drag = ({ clientX, buttons, pointerId }) => {
      if (buttons !== 1) return;
      stage.setPointerCapture(pointerId);
      const { left, width } = stage.getBoundingClientRect();
      wipeTo((100 * (clientX - left)) / width);
    };
    stage.addEventListener("pointerdown", drag);
    stage.addEventListener("pointermove", drag);
    const stopAt = (frame) => {
      this.#pause();
      this.#goTo(frame);
    };
    const zoomTo = (isZoomed) => {
      this.#isZoomed = stage.classList.toggle("ar-zoomed", isZoomed);
      zoom.textContent = t(isZoomed ? "zoomOut" : "zoomIn");
    };
    const zoom = button("zoomIn", () => zoomTo(!this.#isZoomed));
    zoomTo(this.#isZoomed);
    const hearing = () => t("hearing", { trial: (this.#hearsLeft ? left : trial).title });
    const hear = button("hearing", () => {
      this.#hearsLeft = !this.#hearsLeft;
      hear.textContent = hearing();
      this.#mute();
    });
    hear.textContent = hearing();
    const parts = (this.#parts = {
      stage,
      play: button("play", () => (this.#playing ? this.#pause() : this.#play())),
      place: slider("ar-place", "frame", frames - 1, 0, stopAt),
      count: element("span", "ar-count"),
    });
    return [
      element("div", "ar-window", stage),
      !isAlone && element("div", "ar-transport", quiet(t("wipe")), wipe),
      frames > 1 && element("div", "ar-transport", parts.play, parts.place),
      trial.footage.step > 1 && quiet(t("thinnedFrames", trial.footage)),
      element(
        "div",
        "ar-buttons",
        frames > 1 && worst !== undefined && button("worstFrame", () => stopAt(worst)),
        zoom,
        trial.audio && !isAlone && hear,
        parts.count,
      ),
    ];
  }

  async #goTo(frame) {
    const [turn, sides, { stage, place, count }] = [++this.#turn, this.#sides, this.#parts];
    this.#frame = frame;
    const images = await Promise.all(sides.map((side) => side.load(frame, this.#playing)));
    if (turn !== this.#turn) return;
    if (images.includes(null)) {
      count.textContent = t("framesGone");
      return;
    }
    sides.forEach((side, index) => side.draw(images[index], frame));
    const [{ naturalWidth, naturalHeight }] = images;
    stage.style.setProperty("--ar-aspect", naturalWidth / naturalHeight);
    stage.style.setProperty("--ar-width", `${naturalWidth}px`);
    stage.classList.toggle("ar-enlarged", stage.clientWidth > 2 * naturalWidth);
    place.value = frame;
    const { frames, step } = sides[1].footage;
    const shown = frame - (frame % step);
    count.textContent = frames > 1 ? t("frameOf", { frame: shown + 1, frames }) : "";
  }

  #mute() {
    this.#sides.forEach(({ audio }, index) => {
      if (audio) audio.muted = this.#hearsLeft === Boolean(index);
    });
  }

  // The clock decides, so a slow disk drops frames and the sound stays in step.
  async #play() {
    const playing = (this.#playing = {});
    const { frames, fps } = this.#sides[1].footage;
    this.#parts.play.textContent = t("pause");
    this.#mute();
    for (let first = this.#frame; this.#playing === playing; first = 0) {
      const start = performance.now() - (1000 * first) / fps;
      for (const { audio } of this.#sides.filter((side) => side.audio)) {
        audio.currentTime = first / fps;
        audio.play().catch(() => {}); // a pause may come before it has loaded
      }
      for (let frame = first; frame < frames && this.#playing === playing;) {
        if (frame !== this.#frame) await this.#goTo(frame);
        await new Promise(requestAnimationFrame);
        frame = Math.floor(((performance.now() - start) * fps) / 1000);
      }
    }
  }

  #pause() {
    if (this.#playing) this.#parts.play.textContent = t("play");
    this.#playing = null;
    for (const { audio } of this.#sides) if (audio) audio.pause();
  }
}
customElements.define("attention-router-viewer", WipeViewer);
