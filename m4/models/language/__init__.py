"""Any stock language model, fitted with added tokens and attention by document."""
