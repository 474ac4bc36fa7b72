int stock = 5;

int restock(int amount) { return stock += amount; }
