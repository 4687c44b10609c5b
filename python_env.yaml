python: "3.11"
dependencies:
  - --constraint constraints.txt
  - .
