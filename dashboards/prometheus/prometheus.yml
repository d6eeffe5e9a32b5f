# Paths are relative to this file.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  # The alert EbbServiceDown and the fleet dashboard look for this name.
  - job_name: ebb
    file_sd_configs:
      - files: [hosts.yml]
