// How turns become the messages that a model reads.

const LOW_DETAIL = { image: { detail: "low" }, file: { detail: "low" }, video: { max_frames: 8 } };

/** The last record is the question. Of an earlier one that got no answer, only the notes count. */
async function messagesOf(records, system) {
  const messages = system ? [{ role: "system", content: system }] : [];
  let parts = [];
  for (const record of records) {
    const isAsked = record.isAnswered || record === records.at(-1);
    for (const attachment of record.attachments) {
      if (attachment.note?.isWhole) parts.push(notePart(attachment));
      else if (isAsked && !attachment.note) parts.push(await mediaPart(attachment, record.detail));
    }
    if (!isAsked) continue;
    if (record.text) parts.push({ type: "text", text: record.text });
    const isPlain = parts.every(({ type }) => type === "text");
    messages.push({ role: "user", content: isPlain ? parts.map(({ text }) => text).join("") : parts });
    if (record.isAnswered) messages.push({ role: "assistant", content: record.answer });
    parts = [];
  }
  return messages;
}

function notePart({ name, note }) {
  return { type: "text", text: `${note.pages ? "Text" : "Transcript"} of ${name}:\n${note.text}\n\n` };
}

async function mediaPart({ file, name: filename, kind }, detail) {
  const [url, options] = [await dataUrlOf(file), detail === "low" && LOW_DETAIL[kind]];
  if (kind === "file") return { type: kind, file: { filename, file_data: url, ...options } };
  return { type: `${kind}_url`, [`${kind}_url`]: { filename, url, ...options } };
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    const refuse = () => reject(new Error(`${file.name} is unreadable, or too large to send`));
    reader.onloadend = () => (reader.result ? resolve(reader.result) : refuse());
    reader.readAsDataURL(file);
  });
}
