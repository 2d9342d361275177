- id: ddpdoctor-scan
  name: ddpdoctor scan
  description: Finds code and launch scripts that make a distributed PyTorch job hang or fail.
  entry: ddpdoctor scan
  language: python
  # Rules read the whole project, such as the script that starts a file, and files of many kinds.
  pass_filenames: false
