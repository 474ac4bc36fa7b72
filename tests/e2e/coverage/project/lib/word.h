int word(const char *text);
