"""The program behind action.yml, the GitHub Action."""
