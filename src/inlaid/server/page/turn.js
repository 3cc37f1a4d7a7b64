// One question and all that came of it. Its `record` is plain data, which the browser stores.
// An attachment may get a `note`: a transcript or a reading, which stands for it from then on.

// A larger recording is stored as its transcript alone.
const MAX_KEPT_RECORDING = 50e6;

class Turn {
  element = fromTemplate("turn");
  #stop = new AbortController();
  #tokens = 0;
  #sentAt = performance.now(); // The times are the browser's, so they include the upload.
  #firstAt;
  #lastAt;
  #usage;
  #parsing = null;
  #parsedAt = 0;

  static begin({ text, attachments }, detail) {
    const id = performance.timeOrigin + performance.now();
    const results = { thinking: "", answer: "", warnings: [], timings: "interrupted" };
    const turn = new Turn({ id, text, attachments, detail, isAnswered: false, ...results });
    turn.element.ariaBusy = "true";
    return turn;
  }

  constructor(record) {
    this.record = record;
    this.#find(".question").textContent = record.text;
    this.#find(".previews").append(...record.attachments.map((attachment) => previewOf(attachment)));
    for (const attachment of record.attachments) if (attachment.note) this.showNote(attachment);
    this.#showWarnings();
    if (record.thinking) this.#showThinking();
    if (record.answer) showMarkdown(this.#find(".answer"), record.answer, record.parsed);
    if (record.sound) this.#showSound();
    if (record.isRestored) this.#showEnd();
  }

  get signal() {
    return this.#stop.signal;
  }

  get hasResults() {
    const { thinking, answer, sound, attachments } = this.record;
    return Boolean(this.#tokens || thinking || answer || sound || attachments.some(({ note }) => note));
  }

  get stored() {
    const lighter = (given) => (given.note && given.file?.size > MAX_KEPT_RECORDING ? { ...given, file: null } : given);
    return { ...this.record, attachments: this.record.attachments.map(lighter), isRestored: true };
  }

  stop() {
    this.#stop.abort();
  }

  report(progress) {
    const status = this.#find(".status");
    status.hidden = !progress;
    if (!progress) return;
    const { task, done, total } = progress;
    status.lastChild.textContent = total ? `${task} · ${Math.floor((100 * done) / total)}%` : task;
    if (total) status.firstChild.value = done / total;
    else status.firstChild.removeAttribute("value");
  }

  startClock() {
    this.#sentAt = performance.now();
  }

  add({ choices: [choice], usage, warnings }) {
    this.warn(warnings);
    this.#usage = usage;
    // The chunk that names the role holds no token.
    if (choice && !choice.delta.role) {
      this.#tokens += 1;
      this.#lastAt = performance.now();
      this.#firstAt ??= this.#lastAt;
      if (choice.delta.reasoning) this.#think(choice.delta.reasoning);
      if (choice.delta.content) this.#say(choice.delta.content);
      if (choice.finish_reason === "length") this.ending = "cut off at the token limit";
    }
    this.#find(".timings").textContent = this.#timings();
  }

  addSound({ sound, warnings }) {
    this.warn(warnings);
    this.record.sound = sound;
    this.#showSound().play().catch(() => {}); // A browser may leave that to the user.
  }

  warn(lines = []) {
    this.record.warnings.push(...lines);
    if (lines.length) this.#showWarnings();
  }

  /** Draws what is new in an attachment's note. */
  showNote(attachment) {
    const [{ name, note }, index] = [attachment, this.record.attachments.indexOf(attachment)];
    let section = this.#find(`.note[data-index="${index}"]`);
    if (!section) {
      this.#find(".notes").append((section = fromTemplate("note")));
      section.dataset.index = index;
      section.ariaLabel = section.querySelector("h2").textContent = name;
    }
    const [content, actions] = [section.querySelector(".content"), section.querySelector(".actions")];
    if (note.pages) content.append(...note.pages.slice(content.children.length).map(sheetOf));
    else content.textContent = note.text || "(no speech)";
    if (note.isOver) actions.replaceChildren(actions.firstChild, ...buttonsOf(name, note));
  }

  async finish() {
    const { record } = this;
    this.#lastAt ??= performance.now();
    await this.#parsing;
    if (record.answer) await this.#parseUpTo(record.answer.length);
    record.timings = this.#timings();
    this.#showEnd();
  }

  #think(text) {
    if (!this.record.thinking) this.#find("details").open = true;
    this.record.thinking += text;
    this.#showThinking();
  }

  /** Whole lines are parsed now and then. What follows them is shown as it is. */
  #say(text) {
    const { record } = this;
    if (!record.answer.trim()) this.#find("details").open = false;
    record.answer += text;
    const rest = this.#find(".answer > .plain");
    if (rest) rest.append(rest.textContent ? text : text.trimStart());
    else showMarkdown(this.#find(".answer"), record.answer, null);
    const lines = record.answer.lastIndexOf("\n") + 1;
    const isDue = !this.#parsing && performance.now() - this.#parsedAt > PARSE_MILLISECONDS;
    if (isDue && lines > (record.parsed?.length ?? 0)) this.#parsing = this.#parseUpTo(lines);
  }

  async #parseUpTo(end) {
    const { record } = this;
    record.parsed = (await parse(record.answer.slice(0, end))) ?? record.parsed;
    showMarkdown(this.#find(".answer"), record.answer, record.parsed);
    [this.#parsing, this.#parsedAt] = [null, performance.now()];
  }

  #showThinking() {
    this.#find("details").hidden = false;
    this.#find(".thinking").textContent = this.record.thinking;
  }

  #showSound() {
    const player = make("audio", { src: URL.createObjectURL(this.record.sound), controls: true });
    return this.#find(".answer").appendChild(player);
  }

  #showWarnings() {
    this.#find(".warnings").replaceChildren(...this.record.warnings.map((line) => make("li", {}, line)));
  }

  #showEnd() {
    const { answer, timings } = this.record;
    this.element.ariaBusy = "false";
    this.#find(".timings").textContent = timings;
    if (answer) this.#find(".timings").after(copyButton(answer.trim()));
  }

  #timings() {
    const decoding = (this.#lastAt - this.#firstAt) / 1000;
    const usage = this.#usage;
    const ofTokens = [
      `first token ${((this.#firstAt - this.#sentAt) / 1000).toFixed(2)} s`,
      // Tokens that arrive in one burst say nothing of their speed.
      decoding > 0.02 && `${((this.#tokens - 1) / decoding).toFixed(0)} tokens/s`,
      `${this.#tokens} generated`,
      usage && `${usage.prompt_tokens} prompt, ${usage.prompt_tokens_details.cached_tokens} cached`,
    ];
    const whole = this.#lastAt && `took ${((this.#lastAt - this.#sentAt) / 1000).toFixed(2)} s`;
    return [...(this.#tokens ? ofTokens : [whole]), this.ending].filter(Boolean).join(" · ");
  }

  #find(selector) {
    return this.element.querySelector(selector);
  }
}

/** A page's picture, beside what was read from it. */
function sheetOf({ number, picture, text, parsed }) {
  const prose = make("div", { className: "prose" });
  if (text) showMarkdown(prose, text, parsed);
  else prose.append("(no text)");
  return make("div", { className: "sheet" }, picture ? pictureOf(picture, `page ${number}`) : make("p"), prose);
}

function buttonsOf(name, { text, pages, srt, vtt }) {
  const stem = name.replace(/\.\w+$/, "");
  const files = pages ? [["Markdown", "md", text]] : [["Text", "txt", text], ["SRT", "srt", srt], ["VTT", "vtt", vtt]];
  const downloads = files.filter(([, , content]) => content);
  return [copyButton(text), ...downloads.map(([label, suffix, content]) => downloadButton(label, `${stem}.${suffix}`, content))];
}
