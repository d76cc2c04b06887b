apiVersion: v2
name: specrelease
description: Turns speculative decoding on in stages, and off by itself when it goes wrong
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
