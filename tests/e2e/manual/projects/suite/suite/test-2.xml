<?xml version="1.0" encoding="UTF-8" standalone="no"?>
<!DOCTYPE testcase PUBLIC "+//IDN sosy-lab.org//DTD test-format testcase 1.1//EN" "testcase-1.1.dtd">
<testcase><input>3</input><input>4</input></testcase>
