// Package signs asks machines whether they are there at all, and witnesses whether the network works.
//
// Firewalls drop any one kind of question, so a machine is asked in every way at once: by ARP or neighbour
// discovery, by an ICMP echo, and by TCP handshakes. The traffic that it sends anyway counts too. Only the machine's
// own word is a sign: neither a router's error is, nor an answer that a switch gives in its name.
//
// No sign is dated later than it arrived, however late this process gets to read it.
package signs
