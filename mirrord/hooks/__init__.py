"""The post-receive hook: its client, its script, and where each kind of git server looks for it."""
