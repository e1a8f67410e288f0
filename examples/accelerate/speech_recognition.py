"""Speech with timestamps: `python speech_recognition.py FILE`, for a mono 16-bit WAV at 16 kHz."""

import sys
import wave

import numpy as np
from transformers import pipeline

import stepwell

name = "openai/whisper-tiny"
transcribe = stepwell.accelerate(pipeline("automatic-speech-recognition", name))

with wave.open(sys.argv[1]) as file:
    sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(1 << 15)
for chunk in transcribe(sound, return_timestamps=True)["chunks"]:
    print(chunk["timestamp"], chunk["text"])
