{#- A coverage report in Cobertura's format. Its data is `CoberturaDocument` in `src/render/cobertura.rs`. -#}
{%- macro rates(figures) -%}
line-rate="{{ (figures.lines.percent() / 100.0)|fmt("{:.4}") }}" branch-rate="{{ (figures.branches.percent() / 100.0)|fmt("{:.4}") }}" complexity="0"
{%- endmacro -%}

<?xml version="1.0" encoding="UTF-8"?>
<coverage {{ rates(total) }} lines-covered="{{ total.lines.hit }}" lines-valid="{{ total.lines.found }}" branches-covered="{{ total.branches.hit }}" branches-valid="{{ total.branches.found }}" version="store" timestamp="0">
<sources><source>.</source></sources>
<packages>
{%- for package in packages %}
<package name="{{ package.figures.name }}" {{ rates(package.figures) }}><classes>
{%- for class in package.classes %}
<class name="{{ class.figures.name }}" filename="{{ class.figures.name }}" {{ rates(class.figures) }}><methods>
{%- for method in class.methods %}
{%- let rate = u8::from(method.hits > 0) %}
<method name="{{ method.name }}" signature="" line-rate="{{ rate }}" branch-rate="{{ rate }}" complexity="0"><lines><line number="{{ method.line }}" hits="{{ method.hits }}"/></lines></method>
{%- endfor %}
</methods><lines>
{%- for (number, line) in class.lines %}
<line number="{{ number }}" hits="{{ line.hits }}" branch="{{ line.branches.found > 0 }}"
  {%- if line.branches.found > 0 %} condition-coverage="{{ 100 * line.branches.hit / line.branches.found }}% ({{ line.branches.hit }}/{{ line.branches.found }})"{% endif -%}
/>
{%- endfor %}
</lines></class>
{%- endfor %}
</classes></package>
{%- endfor %}
</packages>
</coverage>
