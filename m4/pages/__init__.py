"""The pages that people look at: the chat, a run's report and a data set's rows."""
