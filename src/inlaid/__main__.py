from inlaid.cli import main

main()
