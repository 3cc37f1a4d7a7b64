// What the page does with a model, by its ability. `run` fills the turn in, or throws.

const USES = {
  chat: {
    title: "Show it something",
    help: "Drop or paste a picture, a PDF, a recording or a video, and ask about it.",
    placeholder: "Ask a question",
    async run({ model, models, turn, earlier, settings, readsPages }) {
      const { record } = turn;
      const able = (ability) => [model, ...models].find(({ abilities }) => abilities.includes(ability));
      const [reader, hearer] = [able("read") ?? model, able("transcribe")];
      const isTaken = ({ kind }) => model.input.includes(hasPages({ kind }) ? "image" : kind);
      await eachFile(turn, async (attachment) => {
        if (hasPages(attachment) && (readsPages || (!isTaken(attachment) && reader !== model))) {
          await readPages(reader, attachment, turn);
        } else if (!isTaken(attachment)) {
          if (hasPages(attachment) || !hearer) throw new Error("no model that is served here takes this kind of file");
          await transcribe(hearer, attachment, "", turn);
        }
      });
      if (!record.text && record.attachments.every(({ note }) => note)) return;
      const messages = await messagesOf([...earlier, record], settings.system);
      turn.startClock();
      const fields = { model: model.id, messages, max_tokens: Number(settings.limit) || undefined };
      try {
        for await (const chunk of api.chat(fields, turn)) turn.add(chunk);
        record.isAnswered = true;
      } finally {
        record.isAnswered ||= turn.signal.aborted && Boolean(record.answer);
      }
    },
  },
  transcribe: {
    title: "Have it written down",
    help: "Drop or attach a recording or a video, and send it.",
    placeholder: "Names and spellings to expect, if any",
    async run({ model, turn }) {
      const { text, attachments } = turn.record;
      if (!attachments.length) throw new Error("attach a recording for this model to transcribe");
      await eachFile(turn, (attachment) => transcribe(model, attachment, text, turn));
    },
  },
  speak: {
    title: "Have it read aloud",
    help: "Type or paste a text, and send it.",
    placeholder: "Text to speak",
    async run({ model, turn }) {
      const { text, attachments } = turn.record;
      if (attachments.length) throw new Error("this model takes only text; remove the attachment");
      turn.addSound(await api.speak(model.id, text, turn));
    },
  },
};

const useOf = ({ abilities }) => USES[Object.keys(USES).find((name) => abilities.includes(name))];
const hasPages = ({ kind }) => kind === "file" || kind === "image";

/** One file's failure does not stop the others. The error has a line for each, with its name. */
async function eachFile(turn, work) {
  const faults = [];
  for (const attachment of turn.record.attachments) {
    try {
      await work(attachment);
    } catch (error) {
      if (turn.signal.aborted) throw error;
      const { name } = attachment;
      faults.push(error.message.includes(name) ? error.message : `${name}: ${error.message}`);
    } finally {
      if (attachment.note) {
        attachment.note.isOver = true;
        turn.showNote(attachment);
        keep(turn);
      }
    }
  }
  if (faults.length) throw new Error(faults.join("\n"));
}

async function transcribe(model, attachment, prompt, turn) {
  for await (const { delta, text, srt, vtt, warnings } of api.transcribe(model.id, attachment.file, prompt, turn)) {
    attachment.note = { text: text ?? (attachment.note?.text ?? "") + delta, srt, vtt };
    turn.warn(warnings);
    turn.showNote(attachment);
  }
  attachment.note.isWhole = true;
}

async function readPages(model, attachment, turn) {
  const note = { text: "", pages: [] };
  for await (const page of api.read(model.id, attachment.name, await dataUrlOf(attachment.file), turn)) {
    const text = page.markdown.replaceAll(/^<!-- (\w+) -->$/gm, "*[$1]*"); // A figure's place.
    note.pages.push({ number: page.index + 1, picture: page.page_image, text, parsed: await parse(text) });
    note.text += (note.text && "\n\n") + page.markdown;
    attachment.note = note;
    turn.warn(page.warnings);
    turn.showNote(attachment);
  }
  note.isWhole = true;
}
