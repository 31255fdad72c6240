// Wipes between the exact result and a trial's. Both sides always show the same frame.
import { api } from "../../../scripts/api.js";
import { button, element, quiet } from "../core/elements.js";
import { language, t, words } from "../core/strings.js";

const AHEAD = 6; // frames that are fetched before their turn

const address = ({ subfolder }, filename) =>
  api.apiURL(`/view?${new URLSearchParams({ type: "temp", subfolder, filename })}`);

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

  constructor(title, footage) {
    Object.assign(this, { title, footage });
    this.audio = footage.has_sound && new Audio(address(footage, "sound.wav"));
  }

  // A long clip has a file only for every few frames.
  #image(frame) {
    const { frames, step, extension } = this.footage;
    const place = Math.floor(Math.min(frame, frames - 1) / step) * step;
    if (!this.#images.has(place)) {
      const image = new Image();
      image.src = address(this.footage, `${place}.${extension}`);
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
  #hearsExact = false;

  disconnectedCallback() {
    this.#pause();
  }

  show(search, row) {
    const output = row?.footage[this.#output] ? this.#output : Object.keys(row?.footage ?? {})[0];
    const key = row ? [search.id, row.name, output, language()].join() : "";
    if (key === this.#key) return;
    const wasPlaying = this.#playing;
    this.#pause();
    this.#key = key;
    this.className = key && "ar-panel ar-viewer";
    this.replaceChildren();
    if (!key) return;
    const exact = search.rows.find(({ name, footage }) => name === "exact" && footage[output]);
    this.#sides = [exact ?? row, row].map(({ title, footage }) => new Side(title, footage[output]));
    const { frames } = row.footage[output];
    const picker = search.outputs.length > 1 && this.#picker(search, row, output);
    const body = frames ? this.#pictures(frames, row.worst_frames[output]) : this.#sounds();
    this.append(...[picker, ...body].filter(Boolean));
    if (frames) this.#goTo(Math.min(this.#frame, frames - 1));
    if (frames > 1 && wasPlaying) this.#play();
  }

  #picker(search, row, output) {
    const made = element(
      "select",
      "ar-button",
      Object.keys(row.footage).map(
        (x) => new Option(`${Number(x) + 1}. ${words(search.outputs[x])}`, x),
      ),
    );
    Object.assign(made, { value: output, ariaLabel: t("output") });
    made.addEventListener("change", () => {
      this.#output = made.value;
      this.show(search, row);
    });
    return made;
  }

  #sounds() {
    return this.#sides.map(({ title, audio }) =>
      element("div", "", quiet(words(title)), Object.assign(audio, { controls: true })),
    );
  }

  #pictures(frames, worst) {
    const [exact, trial] = this.#sides;
    const stage = element("div", "ar-stage", exact.canvas, trial.canvas, element("div", "ar-edge"));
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
    const zoom = button("zoomIn", () => {
      zoom.textContent = t(stage.classList.toggle("ar-zoomed") ? "zoomOut" : "zoomIn");
    });
    const hearing = () => t("hearing", { trial: (this.#hearsExact ? exact : trial).title });
    const hear = button("hearing", () => {
      this.#hearsExact = !this.#hearsExact;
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
    const names = [`◀ ${words(exact.title)}`, `${words(trial.title)} ▶`];
    return [
      element(
        "div",
        "ar-spread",
        names.map((name) => element("b", "", name)),
      ),
      element("div", "ar-window", stage),
      element("div", "ar-transport", quiet(t("wipe")), wipe),
      frames > 1 && element("div", "ar-transport", parts.play, parts.place),
      trial.footage.step > 1 && quiet(t("thinnedFrames", trial.footage)),
      element(
        "div",
        "ar-buttons",
        frames > 1 && worst !== undefined && button("worstFrame", () => stopAt(worst)),
        zoom,
        trial.audio && hear,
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
      if (audio) audio.muted = this.#hearsExact === Boolean(index);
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
