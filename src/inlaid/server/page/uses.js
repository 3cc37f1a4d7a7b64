// What the page does with a model, by its ability.

const USES = {
  chat: {
    title: "Show it something",
    help: "Drop or paste a picture, a PDF, a sound clip or a video, and ask about it.",
    placeholder: "Ask a question",
    async run({ model, question, history, turn, signal }) {
      turn.message = await messageOf(question, byId("low-detail").checked);
      const chunks = api.chat(model, [...history, turn.message], signal, () => turn.startClock());
      for await (const chunk of chunks) turn.add(chunk);
    },
  },
  transcribe: {
    title: "Have it written down",
    help: "Drop or attach a recording or a video, and send it.",
    placeholder: "Names and spellings to expect, if any",
    async run({ model, question: { text, attachments }, turn, signal }) {
      if (!attachments.length) throw new Error("attach a recording for this model to transcribe");
      turn.startClock();
      for (const { file } of attachments) {
        turn.addTranscript(await api.transcribe(model, file, text, signal));
      }
    },
  },
  speak: {
    title: "Have it read aloud",
    help: "Type or paste a text, and send it.",
    placeholder: "Text to speak",
    async run({ model, question: { text, attachments }, turn, signal }) {
      if (attachments.length) throw new Error("this model takes only text; remove the attachment");
      turn.startClock();
      turn.addSound(await api.speak(model, text, signal));
    },
  },
};

const useOf = (abilities) => USES[Object.keys(USES).find((name) => abilities.includes(name))];

function showUse(use) {
  byId("welcome").querySelector("h2").textContent = use.title;
  byId("welcome").querySelector("p").textContent = use.help;
  byId("question").placeholder = use.placeholder;
  byId("attach").hidden = use === USES.speak;
  byId("detail").hidden = use !== USES.chat;
}
