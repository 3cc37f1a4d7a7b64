"""Runs the frameworks that people use against a real `inlaid serve`, each at its defaults.

    pip install openai-agents "pydantic-ai-slim[openai]" langchain langchain-openai litellm
    npm install --prefix FOLDER ai @ai-sdk/openai zod
    python tests/clients/check.py --node FOLDER

Each must complete a streamed answer, a picture, a typed result and a tool's round trip. The
frameworks may be in another environment than Inlaid; `--inlaid` then names its command.
"""

import argparse
import asyncio
import base64
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

TALKER, SEER = (
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
)
KEY = "sesame"
RECEIPT = Path(__file__).parents[2].joinpath("examples/receipt.jpg").read_bytes()
RECEIPT_URL = f"data:image/jpeg;base64,{base64.b64encode(RECEIPT).decode()}"
QUESTIONS = {
    "stream": "What is the capital of France? Answer in one sentence.",
    "picture": "What is the total?",
    "typed": "Oslo is the capital of Norway. Give the city and its country.",
    "tool": "What is the weather in Oslo?",
}
FORECAST = "It is 17 degrees and foggy."
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "PYDANTIC_AI_NO_BANNER": "1",
}
PASSES = {
    "stream": lambda pieces: len(pieces) > 1 and "Paris" in "".join(pieces),
    "picture": lambda text: "16.75" in text,
    "typed": lambda place: place == {"city": "Oslo", "country": "Norway"},
    "tool": lambda text: "17" in text,  # Only the tool knows it.
}


class Place(BaseModel):
    city: str
    country: str


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return FORECAST


class AgentsSdk:
    def __init__(self):
        import agents

        self.sdk = agents

    def run(self, question, model=TALKER, **options):
        agent = self.sdk.Agent(name="Helper", model=self.model(model), **options)
        return self.sdk.Runner.run_sync(agent, question).final_output

    def model(self, name):
        return f"openai/{name}"  # The SDK takes what precedes the first slash for a provider.

    def stream(self, question):
        async def pieces():
            agent = self.sdk.Agent(name="Helper", model=self.model(TALKER))
            events = self.sdk.Runner.run_streamed(agent, question).stream_events()
            raw = [event.data async for event in events if event.type == "raw_response_event"]
            return [event.delta for event in raw if event.type == "response.output_text.delta"]

        return LOOP.run_until_complete(pieces())

    def picture(self, question):
        image = {"type": "input_image", "image_url": RECEIPT_URL, "detail": "auto"}
        content = [image, {"type": "input_text", "text": question}]
        return self.run([{"role": "user", "content": content}], SEER)

    def typed(self, question):
        return self.run(question, output_type=Place).model_dump()

    def tool(self, question):
        return self.run(question, tools=[self.sdk.function_tool(get_weather)])


class PydanticAi:
    def __init__(self):
        import pydantic_ai

        self.sdk = pydantic_ai

    def agent(self, model=TALKER, **options):
        return self.sdk.Agent(f"openai:{model}", **options)

    def stream(self, question):
        return list(
            self.agent().run_stream_sync(question).stream_text(delta=True, debounce_by=None)
        )

    def picture(self, question):
        image = self.sdk.BinaryContent(RECEIPT, media_type="image/jpeg")
        return self.agent(SEER).run_sync([image, question]).output

    def typed(self, question):
        return self.agent(output_type=Place).run_sync(question).output.model_dump()

    def tool(self, question):
        return self.agent(tools=[get_weather]).run_sync(question).output


class LangChain:
    def __init__(self):
        from langchain_openai import ChatOpenAI

        self.talker, self.seer = ChatOpenAI(model=TALKER), ChatOpenAI(model=SEER)

    def stream(self, question):
        return [chunk.text for chunk in self.talker.stream(question)]

    def picture(self, question):
        content = [{"type": "image", "url": RECEIPT_URL}, {"type": "text", "text": question}]
        return self.seer.invoke([{"role": "user", "content": content}]).text

    def typed(self, question):
        return self.talker.with_structured_output(Place).invoke(question).model_dump()

    def tool(self, question):
        from langchain.agents import create_agent

        agent = create_agent(self.talker, tools=[get_weather])
        return agent.invoke({"messages": [{"role": "user", "content": question}]})["messages"][
            -1
        ].text


class LiteLlm:
    def __init__(self):
        import litellm

        litellm.telemetry = False
        self.sdk = litellm

    def complete(self, question, *later, model=TALKER, **options):
        messages = [{"role": "user", "content": question}, *later]
        return self.sdk.completion(f"openai/{model}", messages, **options)

    def stream(self, question):
        return [c.choices[0].delta.content or "" for c in self.complete(question, stream=True)]

    def picture(self, question):
        image = {"type": "image_url", "image_url": {"url": RECEIPT_URL}}
        content = [image, {"type": "text", "text": question}]
        return self.complete(content, model=SEER).choices[0].message.content

    def typed(self, question):
        return json.loads(self.complete(question, response_format=Place).choices[0].message.content)

    def tool(self, question):
        parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
        function = {"name": "get_weather", "description": get_weather.__doc__}
        tools = [{"type": "function", "function": function | {"parameters": parameters}}]
        asked = self.complete(question, tools=tools).choices[0].message
        (call,) = asked.tool_calls
        forecast = get_weather(**json.loads(call.function.arguments))
        result = {"role": "tool", "tool_call_id": call.id, "content": forecast}
        return self.complete(question, asked, result, tools=tools).choices[0].message.content


class VercelSdk:
    def __init__(self, folder):
        self.folder = folder

    def __getattr__(self, job):
        def run(question):
            given = {"job": job, "question": question, "talker": TALKER, "seer": SEER}
            given |= {"picture": RECEIPT_URL, "forecast": FORECAST}
            script = Path(__file__).with_name("vercel.mjs").read_text()
            command = ["node", "--input-type=module", "--eval", script]
            options = {"cwd": self.folder, "input": json.dumps(given), "text": True}
            return json.loads(subprocess.check_output(command, **options))

        return run


@contextmanager
def serving(inlaid):
    """Yields the base URL. The server's log is passed on."""
    command = [inlaid, "serve", TALKER, SEER, "--port=0", f"--api-key={KEY}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r" at (http://\S+)", line):
                    break
            else:
                sys.exit("the server did not start")
            threading.Thread(
                target=sys.stderr.writelines, args=[server.stderr], daemon=True
            ).start()
            yield f"{found[1]}/v1"
        finally:
            server.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--inlaid", default="inlaid")
    parser.add_argument("--node", metavar="FOLDER", help="where Vercel's SDK is installed")
    args = parser.parse_args()

    failures = 0
    with serving(args.inlaid) as url:
        os.environ.update(QUIET, OPENAI_BASE_URL=url, OPENAI_API_KEY=KEY)
        clients = [AgentsSdk(), PydanticAi(), LangChain(), LiteLlm()]
        for client in clients + ([VercelSdk(args.node)] if args.node else []):
            for job, question in QUESTIONS.items():
                try:
                    result = getattr(client, job)(question)
                    passed = PASSES[job](result)
                except Exception as error:
                    result, passed = error, False
                failures += not passed
                verdict = "ok" if passed else "FAILED"
                print(f"{type(client).__name__:11}{job:8}{verdict:7}{result!r:.300}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    asyncio.set_event_loop(LOOP := asyncio.new_event_loop())
    main()
