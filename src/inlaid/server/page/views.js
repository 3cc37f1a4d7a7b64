// Draws attachments, turns and the key dialog. Whatever a user or a model wrote is set as text.

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => document.importNode(byId(id).content.firstElementChild, true);

function previewOf({ file, kind, url }, onRemove) {
  const figure = fromTemplate("preview");
  if (kind !== "file") {
    const media = document.createElement(kind === "image" ? "img" : kind);
    Object.assign(media, kind === "image" ? { alt: file.name } : { controls: true }, { src: url });
    media.onerror = () => media.remove(); // The server reads more formats than a browser shows.
    figure.prepend(media);
  }
  figure.title = figure.querySelector("figcaption").textContent = file.name;
  const button = figure.querySelector("button");
  button.ariaLabel = `Remove ${file.name}`;
  button.onclick = onRemove;
  return figure;
}

/** A question and its answer. The times are the browser's, so they include the upload. */
class Turn {
  element = fromTemplate("turn");
  message; // The question, if it is part of the conversation.
  answer = "";
  #thinking = "";
  #tokens = 0;
  #sentAt;
  #firstAt;
  #lastAt;
  #usage;
  #ending;

  constructor(text, attachments) {
    this.#find(".question").textContent = text;
    this.#find(".previews").append(...attachments.map((attachment) => attachment.preview));
  }

  get hasBegun() {
    return this.#lastAt !== undefined;
  }

  startClock() {
    this.#sentAt = performance.now();
  }

  add({ choices: [choice], usage, warnings }) {
    this.#warn(warnings);
    this.#usage = usage;
    // The chunk that names the role holds no token.
    if (choice && !choice.delta.role) {
      this.#tokens += 1;
      this.#lastAt = performance.now();
      this.#firstAt ??= this.#lastAt;
      if (choice.delta.reasoning) this.#think(choice.delta.reasoning);
      if (choice.delta.content) this.#say(choice.delta.content);
      if (choice.finish_reason === "length") this.#ending = "cut off at the token limit";
    }
    this.#showTimings();
  }

  addTranscript({ text, warnings }) {
    this.#warn(warnings);
    this.#lastAt = performance.now();
    this.#say((this.answer && "\n\n") + (text || "(no speech)"));
  }

  addSound({ sound, warnings }) {
    this.#warn(warnings);
    this.#lastAt = performance.now();
    const player = Object.assign(new Audio(URL.createObjectURL(sound)), { controls: true });
    this.#find(".answer").append(player);
    player.play().catch(() => {}); // A browser may leave that to the user.
  }

  finish(stopped) {
    if (stopped) this.#ending = "stopped";
    this.element.ariaBusy = "false";
    this.#showTimings();
  }

  #warn(lines = []) {
    const itemOf = (textContent) => Object.assign(document.createElement("li"), { textContent });
    this.#find(".warnings").append(...lines.map(itemOf));
  }

  #think(text) {
    if (!this.#thinking) Object.assign(this.#find("details"), { hidden: false, open: true });
    this.#thinking += text;
    this.#find(".thinking").append(text);
  }

  #say(text) {
    const isFirst = !this.answer.trim();
    if (isFirst) this.#find("details").open = false;
    this.answer += text;
    this.#find(".answer").append(isFirst ? text.trimStart() : text);
  }

  #showTimings() {
    const decoding = (this.#lastAt - this.#firstAt) / 1000;
    const usage = this.#usage;
    const ofTokens = [
      `first token ${((this.#firstAt - this.#sentAt) / 1000).toFixed(2)} s`,
      // Tokens that arrive in one burst say nothing of their speed.
      decoding > 0.02 && `${((this.#tokens - 1) / decoding).toFixed(0)} tokens/s`,
      `${this.#tokens} generated`,
      usage && `${usage.prompt_tokens} prompt, ${usage.prompt_tokens_details.cached_tokens} cached`,
    ];
    const whole = `took ${((this.#lastAt - this.#sentAt) / 1000).toFixed(2)} s`;
    const facts = [...(this.#tokens ? ofTokens : [whole]), this.#ending];
    this.#find(".timings").textContent = facts.filter(Boolean).join(" · ");
  }

  #find(selector) {
    return this.element.querySelector(selector);
  }
}

/** Follows growing content, except while the reader has scrolled back. */
function followEnd(scroller, content) {
  let following = true;
  let lastTop = 0;
  scroller.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < 8) following = true;
    else if (scrollTop < lastTop) following = false;
    lastTop = scrollTop;
  };
  const observer = new ResizeObserver(() => {
    if (following) scroller.scrollTop = scroller.scrollHeight;
  });
  observer.observe(content);
  observer.observe(scroller);
}

async function askForKey(wasWrong) {
  const dialog = byId("key-dialog");
  byId("key-reason").textContent = wasWrong ? "That key was refused." : "This server needs an API key.";
  byId("key").value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return dialog.returnValue ? byId("key").value : "";
}
