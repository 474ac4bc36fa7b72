int four(void);
