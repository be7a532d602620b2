from adcp_http.seller.commands import main

if __name__ == "__main__":
    main()
