fiar capacity --tp 8 --hidden 7168 --created-for 73x512
