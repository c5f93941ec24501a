# Rules beside Kingfisher's own, which know credentials by their vendors' formats.
rules:
  # Kingfisher reports one only beside its secret key, which a log may hold in another message.
  - name: AWS access key id
    id: trainer.aws-access-key-id
    pattern: \b((?:AKIA|ASIA)[A-Z0-9]{16})\b
    min_entropy: 2.5
    confidence: medium

  # A value that looks random, and is assigned to a name such as DB_PASSWORD or apiKey.
  - name: Assigned credential
    id: trainer.assigned-credential
    pattern: |-
      (?i)(?:password|passwd|secret|token|(?:api|access|secret|private)[_-]?key)["']?[ \t]{0,3}[:=][ \t]{0,3}["']?([a-z0-9][a-z0-9+/!@#%^*~-]{9,199}={0,2})["'\s,;&]
    min_entropy: 3.0
    confidence: medium
    pattern_requirements:
      min_digits: 1
      min_lowercase: 1
      ignore_if_contains: [example, your, xxxx, placeholder, changeme, token, password]
