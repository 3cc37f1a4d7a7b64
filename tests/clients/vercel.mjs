// One job of check.py with Vercel's AI SDK. It reads the job from stdin, and prints the result.

import { readFileSync } from "node:fs";
import { openai } from "@ai-sdk/openai";
import { Output, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { job, question, talker, seer, picture, forecast } = JSON.parse(readFileSync(0, "utf8"));
const asked = { model: openai(talker), prompt: question };

const jobs = {
  async stream() {
    const pieces = [];
    for await (const piece of streamText(asked).textStream) pieces.push(piece);
    return pieces;
  },
  // The follow-up sends the first answer back as an item_reference.
  async picture() {
    const content = [{ type: "image", image: picture }, { type: "text", text: question }];
    const messages = [{ role: "user", content }];
    const first = await generateText({ model: openai(seer), messages });
    messages.push(...first.response.messages, { role: "user", content: question });
    return (await generateText({ model: openai(seer), messages })).text;
  },
  async typed() {
    const schema = z.object({ city: z.string(), country: z.string() });
    return (await generateText({ ...asked, output: Output.object({ schema }) })).output;
  },
  async tool() {
    const get_weather = tool({
      description: "Get the current weather in a city.",
      inputSchema: z.object({ city: z.string() }),
      execute: async () => forecast,
    });
    return streamText({ ...asked, tools: { get_weather }, stopWhen: stepCountIs(3) }).text;
  },
};

console.log(JSON.stringify(await jobs[job]()));
