"""From ids to text, words and subtitles."""
