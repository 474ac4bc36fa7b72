{#- The metadata of a reduced test suite, in Test-Comp's format. Its data is `SuiteMetadata` in
    `src/output/reduced_suite.rs`. -#}
<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE test-metadata PUBLIC "+//IDN sosy-lab.org//DTD test-format test-metadata 1.1//EN" "https://sosy-lab.org/test-format/test-metadata-1.1.dtd">
<test-metadata>
  <sourcecodelang>C</sourcecodelang>
  <producer>store {{ store_version }}</producer>
  <specification>{{ specification }}</specification>
  <programfile>{{ program_name }}</programfile>
  <programhash>{{ program_hash }}</programhash>
  <entryfunction>{{ entry_function }}</entryfunction>
  <architecture>{{ architecture }}</architecture>
  <inputtestsuitefile>{{ original_suite_name }}</inputtestsuitefile>
  {%- if let Some(hash) = original_suite_hash %}
  <inputtestsuitehash>{{ hash }}</inputtestsuitehash>
  {%- endif %}
  <creationtime>{{ creation_time }}</creationtime>
</test-metadata>
