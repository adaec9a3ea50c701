// Transcribes a file with nothing but the NATS and MessagePack libraries.
//
//	go mod init transcribe && go mod tidy
//	go run . [-job] FILE
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand"
	"os"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nuid"
	"github.com/vmihailenco/msgpack/v5"
)

type reply struct {
	Text   string `msgpack:"text"`
	Object string `msgpack:"object"`
	Error  *struct {
		Code         string `msgpack:"code"`
		Message      string `msgpack:"message"`
		RetryAfterMs int64  `msgpack:"retry_after_ms"`
	} `msgpack:"error"`
}

// A file too large for a message goes into the Object Store first.
func body(nc *nats.Conn, js nats.JetStreamContext, audio []byte) []byte {
	var value any = audio
	if int64(len(audio)) > nc.MaxPayload()-1024 {
		name := nuid.Next()
		must(must(js.ObjectStore("whisperq-audio")).PutBytes(name, audio))
		value = map[string]any{"object": name, "delete_after": true}
	}
	return must(msgpack.Marshal(map[string]any{"audio": value, "accept_object": true}))
}

// A reply too large for a message comes back through the Object Store.
func read(js nats.JetStreamContext, data []byte) (answer reply) {
	if err := msgpack.Unmarshal(data, &answer); err != nil {
		log.Fatal(err)
	}
	if answer.Object != "" {
		return read(js, must(must(js.ObjectStore("whisperq-replies")).GetBytes(answer.Object)))
	}
	return answer
}

// Asks again for as long as the pool is busy.
func request(nc *nats.Conn, js nats.JetStreamContext, payload []byte) reply {
	for {
		answer := read(js, must(nc.Request("whisperq.transcribe", payload, time.Hour)).Data)
		if answer.Error == nil || answer.Error.Code != "busy" {
			return answer
		}
		log.Print("busy; trying again")
		wait := answer.Error.RetryAfterMs
		time.Sleep(time.Duration(wait+rand.Int63n(wait/2+1)) * time.Millisecond)
	}
}

// Once the publish is acknowledged, the job outlives any worker, and this program too.
func job(js nats.JetStreamContext, payload []byte) reply {
	id := nuid.Next()
	must(js.Publish("whisperq.jobs."+id, payload))
	results := must(js.KeyValue("whisperq-results"))
	for {
		if entry, err := results.Get(id); !errors.Is(err, nats.ErrKeyNotFound) {
			return read(js, must(entry, err).Value())
		}
		time.Sleep(500 * time.Millisecond)
	}
}

func main() {
	durable := flag.Bool("job", false, "send it as a durable job")
	flag.Parse()
	// An empty address means nats://127.0.0.1:4222.
	nc := must(nats.Connect(os.Getenv("NATS_URL")))
	defer nc.Close()
	js := must(nc.JetStream())
	payload := body(nc, js, must(os.ReadFile(flag.Arg(0))))

	var answer reply
	if *durable {
		answer = job(js, payload)
	} else {
		answer = request(nc, js, payload)
	}
	if answer.Error != nil {
		log.Fatal(answer.Error.Message)
	}
	fmt.Println(answer.Text)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
