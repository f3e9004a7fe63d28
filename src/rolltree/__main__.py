from rolltree.cli import main

main()
