# Scrape each replica by its own address, not through a load balancer.
rule_files: [alerts.yaml]

scrape_configs:
  - job_name: offing
    # Create the token with: offing token create prometheus --ring default
    # Omit this section if the mirror allows anonymous callers.
    authorization:
      credentials_file: offing-token
    static_configs:
      - targets: ["mirror.example.test:7447"]
