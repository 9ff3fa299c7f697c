"""Asks two questions about one long text, each in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = Path(__file__).parent.parent / "LICENSE"
QUESTIONS = ["What is the name of this license?", "Does this license give any warranty?"]


def ask(question: str, store: str) -> dict:
    command = [sys.executable, "-m", "kvkeep", "generate", "--json", "--max-new-tokens", "32"]
    command += ["--model", MODEL, "--prompt-file", str(DOCUMENT), question]
    environment = os.environ | {"KVKEEP_DIR": store}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def main() -> None:
    print(f"Asking {MODEL} about {DOCUMENT.name}, with an empty store.", flush=True)
    seconds = []
    with tempfile.TemporaryDirectory(prefix="kvkeep-demo-") as store:
        for number, question in enumerate(QUESTIONS, 1):
            print(f"\nProcess {number}: {question}", flush=True)
            answer = ask(question, store)
            print(f"Answer: {' '.join(answer['text'].split())}", flush=True)
            seconds.append(answer["ttft_s"])
    cold, warm = seconds
    print(
        f"\nTime to first token: {cold:.2f} s cold, {warm:.2f} s warm ({cold / warm:.1f}× sooner)"
    )


if __name__ == "__main__":
    main()
