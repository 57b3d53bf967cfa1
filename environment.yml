# Upstream fairseq, which needs Python 3.10. In a clone: conda env create --file environment.yml
name: selfkd
channels:
  - conda-forge
dependencies:
  - python=3.10
  - fairseq=0.12
  - pytorch>=2.7,<2.15
  - torchaudio  # fairseq asks for it, and pip would fetch a second torch to go with its own
  - pip<24.1  # a newer one rejects the metadata of fairseq's omegaconf
  - pip:
      - --editable .
