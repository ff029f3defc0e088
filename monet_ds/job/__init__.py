"""What makes ranks one job: they meet, agree, watch each other and end together."""
